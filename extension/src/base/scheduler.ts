const TIME_SLICE_MS = 16;

/** Exhausts `steps`, yielding to the event loop after each time slice. */
export async function runTimeSliced(steps: Iterator<unknown>, signal?: AbortSignal): Promise<void> {
  let start = performance.now();
  while (!signal?.aborted && !steps.next().done) {
    if (performance.now() - start < TIME_SLICE_MS) continue;
    await new Promise((resolve) => setTimeout(resolve));
    start = performance.now();
  }
}

/** Exhausts `steps` synchronously. */
export function runToCompletion(steps: Iterator<unknown>): void {
  while (!steps.next().done);
}
