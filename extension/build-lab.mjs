/** Builds the prebuilt JupyterLab extension into build/labextension. */
import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { execPath } from "node:process";
import { build } from "esbuild";

const HOST_PACKAGES = /^@(jupyterlab|lumino|codemirror)\//;

export async function buildLabExtension() {
  const { name, version, description, license, devDependencies } = JSON.parse(
    readFileSync("package.json", "utf8"),
  );
  const sharedNames = Object.keys(devDependencies).filter((dependency) =>
    HOST_PACKAGES.test(dependency),
  );
  await build({
    entryPoints: { index: "src/lab/index.ts" },
    outdir: "build/source",
    bundle: true,
    format: "esm",
    target: "es2022",
    external: sharedNames,
    logLevel: "warning",
  });

  // Jupyter's builder wraps that bundle, so that it gets these packages from the running Lab.
  const getSharedConfig = (dependency) => ({
    bundled: false,
    singleton: true,
    requiredVersion: `^${devDependencies[dependency].match(/\d+/)[0]}`,
  });
  const jupyterlab = {
    extension: true,
    outputDir: "../labextension",
    sharedPackages: Object.fromEntries(
      sharedNames.map((dependency) => [dependency, getSharedConfig(dependency)]),
    ),
  };
  const files = { main: "index.js", style: "index.css" };
  const manifest = { name, version, description, license, ...files, jupyterlab };
  writeFileSync("build/source/package.json", JSON.stringify(manifest));
  const builder = "node_modules/@jupyter/builder/lib/build-labextension.js";
  const core = "node_modules/@jupyterlab/core-meta/core.package.json";
  execFileSync(execPath, [builder, "--core-package-file", core, "build/source"], { stdio: "pipe" });
}
