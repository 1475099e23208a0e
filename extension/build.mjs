import { build } from "esbuild";
import { buildLabExtension } from "./build-lab.mjs";

const common = {
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  outdir: "../ortlab/widgets/static",
  logLevel: "warning",
};

// The loader is saved with every widget, so it stays apart from the views.
await build({ ...common, entryPoints: { loader: "src/base/loader.ts", views: "src/index.ts" } });

await buildLabExtension();
