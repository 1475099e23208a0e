/** Runs regular expressions in a worker, which can be terminated on catastrophic backtracking. */

const TIMEOUT_SECONDS = 3;

const WORKER_SCRIPT = `onmessage = ({ data: [pattern, lists] }) =>
  postMessage(Uint8Array.from(lists, (json) => JSON.parse(json).some((name) => pattern.test(name))));`;

export class SearchError extends Error {}

export function compilePattern(source: string): RegExp {
  try {
    return new RegExp(source);
  } catch {
    throw new SearchError("bad regular expression");
  }
}

/** For each list of names, as JSON, whether one of them matches. */
export async function matchInWorker(pattern: RegExp, lists: string[], signal: AbortSignal) {
  const url = URL.createObjectURL(new Blob([WORKER_SCRIPT], { type: "text/javascript" }));
  const worker = new Worker(url);
  try {
    return await new Promise<Uint8Array>((resolve, reject) => {
      const rejectWith = (message: string) => () => reject(new SearchError(message));
      worker.onmessage = ({ data }: MessageEvent<Uint8Array>) => resolve(data);
      worker.onerror = rejectWith("the regular expression could not be run");
      signal.addEventListener("abort", rejectWith("stopped"));
      setTimeout(rejectWith("the regular expression is too slow"), 1000 * TIMEOUT_SECONDS);
      worker.postMessage([pattern, lists]);
    });
  } finally {
    worker.terminate();
    URL.revokeObjectURL(url);
  }
}
