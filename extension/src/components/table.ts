/** A sortable table with a selected row, which the arrow keys move. */
import { type Child, h, setChildren } from "../base/dom";
import "./components.css";
import { abbreviateNames, renderName } from "./names";
import { formatCount } from "./number_format";

export interface Column<Row> {
  title: string;
  help?: string;
  /** The sort key. Strings are left-aligned. Null sorts last. */
  value: (row: Row) => string | number | null;
  cell?: (row: Row) => Child | Child[];
}

const PAGE_SIZE = 200;

export function createBar(fraction: number, color?: string): HTMLElement {
  const element = h("span.ortlab-bar");
  element.style.setProperty("--fraction", `${100 * Math.min(1, fraction)}%`);
  if (color) element.style.setProperty("--color", color);
  return element;
}

export class Table<Row> {
  readonly element = h("div.ortlab-table", {
    tabindex: 0,
    onkeydown: (event: KeyboardEvent) => this.onKeyDown(event),
  });
  private columns: Column<Row>[] = [];
  private rows: Row[] = [];
  private rowElements: HTMLElement[] = [];
  private shortNames = new Map<string, string>();
  private visibleCount = PAGE_SIZE;
  private activeRow?: Row;
  private isSelected: (row: Row) => boolean = () => false;

  constructor(
    private order: { title: string; descending: boolean },
    private readonly onSelect: (row: Row) => void,
  ) {
    // The element has no height to scroll in until it is attached.
    new ResizeObserver((_, observer) => {
      if (!this.element.clientHeight) return;
      observer.disconnect();
      this.markSelected(this.isSelected);
    }).observe(this.element);
  }

  setData(columns: Column<Row>[], rows: Row[]): void {
    Object.assign(this, { columns, rows: [...rows], visibleCount: PAGE_SIZE });
    const cells = columns.flatMap(({ value, cell }) => (cell ? [] : rows.map(value)));
    this.shortNames = abbreviateNames(cells.filter((text) => typeof text === "string"));
    this.render();
  }

  /** Marks the rows that satisfy `isSelected`, and scrolls to one. */
  markSelected(isSelected: (row: Row) => boolean): void {
    this.isSelected = isSelected;
    const first = this.selectedIndex;
    if (first >= this.visibleCount) this.showRows(first + 1);
    this.rowElements.forEach((tr, i) => (tr.ariaSelected = String(isSelected(this.rows[i]))));
    if (first < 0) return;
    // Not `scrollIntoView`, which would move the notebook too.
    const { offsetTop, offsetHeight } = this.rowElements[first];
    const minScroll = offsetTop + offsetHeight - this.element.clientHeight;
    const maxScroll = offsetTop - offsetHeight;
    const { scrollTop } = this.element;
    if (scrollTop < minScroll || scrollTop > maxScroll)
      this.element.scrollTop = (minScroll + maxScroll) / 2;
  }

  /** The index of `activeRow` if it is selected, or else of the first selected row. */
  private get selectedIndex(): number {
    const index = this.rows.findIndex((row) => row === this.activeRow && this.isSelected(row));
    return index < 0 ? this.rows.findIndex(this.isSelected) : index;
  }

  private showRows(rowCount: number): void {
    this.visibleCount = Math.ceil(rowCount / PAGE_SIZE) * PAGE_SIZE;
    this.render();
  }

  private onKeyDown(event: KeyboardEvent): void {
    const offset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!offset) return;
    event.preventDefault();
    const row = this.rows[this.selectedIndex + offset];
    if (row) this.selectRow(row);
  }

  private selectRow(row: Row): void {
    this.activeRow = row;
    this.onSelect(row);
  }

  private render(): void {
    const { value } =
      this.columns.find(({ title }) => title === this.order.title) ?? this.columns[0];
    const sign = this.order.descending ? -1 : 1;
    const collator = new Intl.Collator("en", { numeric: true });
    this.rows.sort((left, right) => {
      const [a, b] = [value(left), value(right)];
      if (a === null || b === null) return Number(a === null) - Number(b === null);
      if (typeof a === "string") return sign * collator.compare(a, String(b));
      return a === b ? 0 : sign * (a - Number(b));
    });
    this.rowElements = this.rows.slice(0, this.visibleCount).map((row) => {
      const cells = this.columns.map((column) => this.renderCell(column, row));
      const onclick = () => this.selectRow(row);
      return h("tr", { "aria-selected": String(this.isSelected(row)), onclick }, ...cells);
    });
    const head = h("tr", ...this.columns.map((column) => this.renderHeader(column)));
    const hiddenCount = this.rows.length - this.visibleCount;
    const showMore = () => this.showRows(2 * this.visibleCount);
    setChildren(
      this.element,
      h("table", h("thead", head), h("tbody", ...this.rowElements)),
      hiddenCount > 0 && h("button", { onclick: showMore }, formatCount(hiddenCount, "more row")),
    );
  }

  private renderCell({ value, cell }: Column<Row>, row: Row): HTMLElement {
    const sortKey = value(row);
    if (sortKey === null) return h("td");
    const content = [cell ? cell(row) : String(sortKey)].flat();
    if (typeof sortKey === "number") return h("td", ...content);
    if (!cell) content[0] = renderName(sortKey, this.shortNames.get(sortKey)!);
    return h("td.ortlab-text-cell", { title: sortKey }, ...content);
  }

  private renderHeader({ title, help, value }: Column<Row>): HTMLElement {
    const isText = this.rows.some((row) => typeof value(row) === "string");
    const isSortColumn = title === this.order.title;
    const onclick = () => {
      this.order = { title, descending: isSortColumn ? !this.order.descending : !isText };
      this.render();
      this.element.querySelector<HTMLElement>("th[aria-sort] button")?.focus();
    };
    const sort = isSortColumn && (this.order.descending ? "descending" : "ascending");
    const button = h("button", { title: help, onclick }, title);
    return h(isText ? "th.ortlab-text-cell" : "th", { "aria-sort": sort }, button);
  }
}
