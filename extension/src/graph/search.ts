import { h, setChildren, throttleToFrame } from "../base/dom";
import { formatInteger } from "../components/number_format";
import type { Item } from "./graph";
import { findItems, QUERY_HELP } from "./query";
import { SearchError } from "./regex_worker";
import type { Viewport } from "./viewport";

const MAX_LISTED = 60;

/** The search field and its list of results. */
export class Search {
  readonly input = h("input", {
    type: "search",
    placeholder: `Search: ${QUERY_HELP}`,
    "aria-label": "Search the graph",
    spellcheck: "false",
    oninput: throttleToFrame(() => void this.updateQuery()),
    onkeydown: (event: KeyboardEvent) => this.onKeyDown(event),
    onfocus: () => this.renderResults(),
  });
  private readonly status = h("span.ortlab-muted", { role: "status" });
  private readonly results = h("div.ortlab-graph-results", { hidden: true, role: "listbox" });
  readonly element = h("div.ortlab-graph-search", this.input, this.status, this.results);
  private search = { query: "", stop: new AbortController(), done: Promise.resolve() };
  private matches: Item[] = [];
  private currentIndex = -1;

  constructor(private readonly viewport: Viewport) {
    this.input.onblur = () => (this.results.hidden = true);
    // Keep the focus in the field, or the list would be hidden before the click.
    this.results.onmousedown = (event) => event.preventDefault();
  }

  /** Resolves when the search for the field's current text completes. */
  private updateQuery(): Promise<void> {
    const query = this.input.value.trim();
    if (query !== this.search.query) {
      this.search.stop.abort();
      const stop = new AbortController();
      const signal = AbortSignal.any([stop.signal, this.viewport.signal]);
      this.search = { query, stop, done: this.runQuery(query, signal) };
    }
    return this.search.done;
  }

  private async runQuery(query: string, signal: AbortSignal): Promise<void> {
    const { state } = this.viewport;
    this.status.textContent = "searching…";
    let matches: Item[] = [];
    let status: string;
    try {
      if (query) matches = await findItems(state.graph.items.slice(1), query, signal);
      status = query && `${formatInteger(matches.length)} found`;
    } catch (error) {
      if (!(error instanceof SearchError)) throw error;
      status = error.message;
    }
    if (signal.aborted) return;
    const isHidden = (item: Item) => Number(!state.scene.visibility.isVisible(item));
    this.matches = matches.sort((a, b) => isHidden(a) - isHidden(b));
    this.currentIndex = -1;
    this.status.textContent = status;
    state.setMatches(matches.length ? matches : undefined);
    this.renderResults();
  }

  private renderResults(): void {
    const rows = this.matches.slice(0, MAX_LISTED).map((item, index) => {
      const attributes = { role: "option", onclick: () => this.goToMatch(index) };
      return h("div", attributes, h("b", item.op?.type ?? item.kind), item.name);
    });
    const onclick = () => this.selectAll();
    const selectAll = h("button", { tabindex: -1, onclick }, "Select all (Alt-Enter)");
    setChildren(this.results, selectAll, ...rows);
    this.results.hidden = !rows.length || !this.input.matches(":focus");
  }

  private selectAll(): void {
    this.viewport.state.selectItems(this.matches);
    this.results.hidden = true;
  }

  private goToMatch(index: number): void {
    const { length } = this.matches;
    if (!length) return;
    this.currentIndex = (index + length) % length;
    this.status.textContent = `${this.currentIndex + 1} of ${formatInteger(length)}`;
    this.results.hidden = true;
    this.viewport.goToItem(this.matches[this.currentIndex]);
  }

  private onKeyDown(event: KeyboardEvent): void {
    const { key, shiftKey, altKey } = event;
    if (!["Escape", "Enter", "ArrowUp", "ArrowDown"].includes(key)) return;
    event.preventDefault();
    event.stopPropagation();
    if (key === "Escape") {
      this.input.value = "";
      this.viewport.canvas.focus();
    }
    const done = this.updateQuery();
    void done.then(() => {
      if (done !== this.search.done) return;
      if (key === "Enter" && altKey) this.selectAll();
      else if (key === "ArrowUp" || (key === "Enter" && shiftKey))
        this.goToMatch(Math.max(this.currentIndex, 0) - 1);
      else this.goToMatch(this.currentIndex + 1);
    });
  }
}
