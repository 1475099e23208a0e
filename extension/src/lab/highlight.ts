/** Highlights a `%%kernel` cell in the language that its first line names. */
import { StreamLanguage, type StreamParser } from "@codemirror/language";
import { c, cpp } from "@codemirror/legacy-modes/mode/clike";
import { Compartment, EditorState, type Extension, Prec } from "@codemirror/state";

const KERNEL_KEYWORDS = /^(KERNEL|KERNEL_AS_STORED|ctx|T)$/;
const CUDA_KEYWORDS =
  /^(__(global|device|host|shared|constant|restrict|forceinline)__|__syncthreads|threadIdx|blockIdx|blockDim|gridDim|warpSize|dim3)$/;

function defineLanguage(
  name: string,
  base: StreamParser<unknown>,
  ...keywords: RegExp[]
): Extension {
  const parser: StreamParser<unknown> = {
    ...base,
    name,
    token(stream, state) {
      if (stream.sol() && stream.match(/^%%kernel\b.*/)) return "meta";
      const style = base.token(stream, state);
      const isCode = style !== "comment" && style !== "string";
      if (isCode && keywords.some((pattern) => pattern.test(stream.current()))) return "keyword";
      // JupyterLab's themes have no color for a type.
      return style === "type" ? "keyword" : style;
    },
  };
  // CodeMirror uses the language with the highest precedence.
  return Prec.highest(StreamLanguage.define(parser));
}

const NO_LANGUAGE: Extension = [];
const LANGUAGES = new Map([
  ["c", defineLanguage("c", c, KERNEL_KEYWORDS)],
  ["c++", defineLanguage("c++", cpp, KERNEL_KEYWORDS)],
  ["cuda", defineLanguage("cuda", cpp, KERNEL_KEYWORDS, CUDA_KEYWORDS)],
]);

function detectLanguage(text: string): Extension {
  const magic = /^\s*%%kernel\b.*/.exec(text)?.[0];
  if (!magic) return NO_LANGUAGE;
  const languageName = /--lang[=\s]+["']?([\w+]+)/.exec(magic)?.[1];
  return LANGUAGES.get(languageName ?? "c") ?? LANGUAGES.get("c")!;
}

export function createHighlighter(text: string): Extension {
  const compartment = new Compartment();
  const languageUpdater = EditorState.transactionExtender.of(
    ({ docChanged, newDoc, startState }) => {
      const language = docChanged && detectLanguage(newDoc.sliceString(0, 2000));
      return language && language !== compartment.get(startState)
        ? { effects: compartment.reconfigure(language) }
        : null;
    },
  );
  return [compartment.of(detectLanguage(text)), languageUpdater];
}
