/** The ranking of nodes, op types and fusable chains by the time that could be saved. */
import type { Channel } from "../base/channel";
import { h, setChildren } from "../base/dom";
import { deliverCell } from "../components/cells";
import { createLatestTaskRunner, createSelect } from "../components/controls";
import { formatDuration, formatNumber } from "../components/number_format";
import { type Column, createBar, Table } from "../components/table";
import { Roofline } from "./roofline";
import { matchesFilter } from "./rows";
import type { HeadroomRow, NodeTime } from "./types";

const KINDS: [string, string][] = [
  ["all", "all"],
  ["chain", "fusable chains"],
  ["op type", "op types"],
  ["node", "nodes"],
];

const getLabel = ({ label, instance_count }: HeadroomRow) =>
  instance_count > 1 ? `${label} ×${instance_count}` : label;

export class Headroom {
  readonly roofline: Roofline;
  readonly table = new Table<HeadroomRow>({ title: "Headroom", descending: true }, (row) =>
    this.selectRow(row),
  );
  readonly kindMenu = createSelect("Rank", KINDS, "all", (kind) => {
    this.kind = kind;
    this.updateTable();
  });
  /** Where a cell's source appears in a host that cannot insert it. */
  readonly cellOutput = h("div.ortlab-headroom-cell");
  private readonly runLatest = createLatestTaskRunner(this.table.element);
  private rows?: HeadroomRow[];
  private activeRow?: HeadroomRow;
  private selected = new Set<number>();
  private kind = "all";
  private filter = "";

  constructor(
    private readonly nodes: NodeTime[],
    private readonly channel: Channel,
    getColor: (opType: string) => string,
    private readonly onSelect: (nodes: number[]) => void,
  ) {
    this.roofline = new Roofline(nodes, getColor, (node) => onSelect([node]));
    this.table.element.classList.add("ortlab-headroom");
  }

  /** Finding chains takes type inference, so the rows are requested on first use. */
  showRows(filter: string): void {
    this.filter = filter;
    this.updateTable();
    this.runLatest(async () => {
      if (this.rows) return;
      this.rows = await this.channel.request<HeadroomRow[]>("get_headroom");
      this.updateTable();
    });
  }

  setSelected(selected: Set<number>): void {
    this.selected = selected;
    const matches = ({ members }: HeadroomRow) =>
      members.length === selected.size && members.every((index) => selected.has(index));
    if (!this.activeRow || !matches(this.activeRow))
      this.activeRow = this.getVisibleRows().find(matches);
    const { activeRow } = this;
    this.table.markSelected((row) =>
      activeRow ? row === activeRow : row.kind === "node" && selected.has(row.members[0]),
    );
    this.drawPlot();
  }

  drawPlot(): void {
    const { activeRow, selected } = this;
    const focus = activeRow ?? this.nodes[[...selected][0]] ?? this.rows?.[0];
    this.roofline.draw(selected, focus, activeRow?.kind === "chain");
  }

  private selectRow(row: HeadroomRow): void {
    if (row !== this.activeRow) setChildren(this.cellOutput);
    this.activeRow = row;
    this.onSelect(row.members);
  }

  private getVisibleRows(): HeadroomRow[] {
    const isOfKind = ({ kind, instance_count }: HeadroomRow) =>
      this.kind === "all" ? kind !== "op type" || instance_count > 1 : kind === this.kind;
    const hasMatch = ({ members }: HeadroomRow) =>
      members.some((index) => matchesFilter(this.nodes[index], this.filter));
    return this.rows?.filter((row) => isOfKind(row) && hasMatch(row)) ?? [];
  }

  private updateTable(): void {
    const rows = this.getVisibleRows();
    this.table.setData(this.createColumns(rows), rows);
    this.activeRow = rows.find((row) => row === this.activeRow);
    this.setSelected(this.selected);
  }

  private createColumns(rows: HeadroomRow[]): Column<HeadroomRow>[] {
    const maxHeadroom = rows[0]?.headroom_seconds || 1;
    const createColumn = (
      title: string,
      help: string,
      value: (row: HeadroomRow) => number | null | undefined,
      format: (value: number) => string,
    ): Column<HeadroomRow> => ({
      title,
      help,
      value: (row) => value(row) ?? null,
      cell: (row) => format(value(row)!),
    });
    const limitHelp = "The least time on this machine. For a chain, as one op";
    return [
      { title: "Name", value: getLabel },
      { title: "Kind", value: ({ kind }) => kind, cell: ({ kind }) => kind },
      {
        title: "Headroom",
        help: "The time that could be saved in a run",
        value: (row) => row.headroom_seconds ?? -1,
        cell: ({ headroom_seconds: seconds, cost_note }) =>
          typeof seconds === "number"
            ? [formatDuration(seconds), createBar(seconds / maxHeadroom)]
            : h("span.ortlab-muted", cost_note),
      },
      { title: "Cell", value: (row) => (row.has_cell ? 1 : null), cell: this.renderCellButton },
      createColumn("Time", "Median over runs", (row) => row.seconds, formatDuration),
      createColumn("Limit", limitHelp, (row) => row.limit_seconds, formatDuration),
      { title: "Bound", value: (row) => row.bound ?? null, cell: (row) => row.bound },
      createColumn("GFLOP/s", "Achieved", (row) => row.gflops_per_second, formatNumber),
      createColumn("GB/s", "Achieved", (row) => row.gigabytes_per_second, formatNumber),
    ];
  }

  private readonly renderCellButton = (row: HeadroomRow): HTMLElement => {
    const onclick = () =>
      this.runLatest(async () => {
        const source = await this.channel.request<string>("generate_cell", { names: row.sources });
        setChildren(this.cellOutput, ...deliverCell(this.cellOutput, source));
      });
    const title = `Insert a cell that implements this ${row.kind}`;
    return h("button", { title, onclick }, "Insert");
  };
}
