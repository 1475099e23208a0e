import js from "@eslint/js";
import ts from "typescript-eslint";

const markupMessage = "Text from a model must stay text: build elements with `h`.";

export default ts.config({ ignores: ["build"] }, js.configs.recommended, {
  files: ["src/**/*.ts"],
  extends: [ts.configs.recommendedTypeChecked],
  languageOptions: { parserOptions: { projectService: true } },
  rules: {
    eqeqeq: "error",
    "no-restricted-properties": [
      "error",
      ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({
        property,
        message: markupMessage,
      })),
    ],
  },
});
