/** The last report of each kernel, kept across a page reload. */
const getStorageKey = (kernelId: string) => `ortlab:ops:${kernelId}`;

export function loadSnapshot<T>(kernelId: string): T[] {
  try {
    return JSON.parse(sessionStorage.getItem(getStorageKey(kernelId)) ?? "[]") as T[];
  } catch {
    return []; // The browser may deny access to storage.
  }
}

export function saveSnapshot(kernelId: string, items: unknown[]): void {
  try {
    sessionStorage.removeItem(getStorageKey(kernelId));
    if (items.length) sessionStorage.setItem(getStorageKey(kernelId), JSON.stringify(items));
  } catch {
    // Storage is denied or full. After a reload, the panel then waits for the kernel.
  }
}
