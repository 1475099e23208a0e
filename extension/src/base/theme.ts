/** Colors for what CSS cannot style: canvases and exports. They match `theme.css`. */

export interface Theme {
  dark: boolean;
  background: string;
  panel: string;
  border: string;
  text: string;
  muted: string;
  accent: string;
  error: string;
}

export const FONT = "system-ui, -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif";

const darkQuery = matchMedia("(prefers-color-scheme: dark)");

/** The theme that JupyterLab, VS Code or marimo declares, or else the browser's preference. */
function getHostTheme(): "light" | "dark" {
  const { jpThemeLight, vscodeThemeKind, theme } = document.body.dataset;
  if (jpThemeLight) return jpThemeLight === "false" ? "dark" : "light";
  // VS Code's dark kinds are "vscode-dark" and "vscode-high-contrast".
  if (vscodeThemeKind) return vscodeThemeKind.endsWith("light") ? "light" : "dark";
  if (theme === "light" || theme === "dark") return theme;
  return darkQuery.matches ? "dark" : "light";
}

function observeHostTheme(listener: () => void, signal: AbortSignal): void {
  const observer = new MutationObserver(listener);
  observer.observe(document.body, {
    attributeFilter: ["data-jp-theme-light", "data-vscode-theme-kind", "data-theme"],
  });
  darkQuery.addEventListener("change", listener, { signal });
  signal.addEventListener("abort", () => observer.disconnect());
}

/** Keeps `data-theme` on `root` current. A selector on <body> would not reach a shadow root. */
export function followHostTheme(root: HTMLElement, signal: AbortSignal): void {
  const updateTheme = () => (root.dataset.theme = getHostTheme());
  observeHostTheme(updateTheme, signal);
  updateTheme();
}

/** The computed colors at `element`, which may be detached from the document. */
export function getTheme(element: Element): Theme {
  const probe = document.createElement("div");
  probe.className = "ortlab";
  probe.dataset.theme = getHostTheme();
  document.body.append(probe);
  const style = getComputedStyle(element.isConnected ? element : probe);
  const readVariable = (name: string) => style.getPropertyValue(`--ortlab-${name}`).trim();
  const theme = {
    dark: readVariable("dark") === "1",
    background: readVariable("background"),
    panel: readVariable("panel"),
    border: readVariable("border"),
    text: readVariable("text"),
    muted: readVariable("muted"),
    accent: readVariable("accent"),
    error: readVariable("error"),
  };
  probe.remove();
  return theme;
}

export function onThemeChange(listener: () => void, signal: AbortSignal): void {
  // JupyterLab hides its shell for the frame in which the theme changes.
  observeHostTheme(() => requestAnimationFrame(listener), signal);
}
