/** The summary of `ortlab.compare`, and the error of each tensor. */
import type { Mount } from "../base/channel";
import { h, setChildren } from "../base/dom";
import { createToggleGroup } from "../components/controls";
import { formatNumber } from "../components/number_format";
import { type Column, createBar, Table } from "../components/table";
import "./linked.css";

interface InitialState {
  summary: string;
  nan: string | null;
  tensors: { tensor: string; node: string; op_type: string; differs: boolean }[];
  absolute: Float64Array;
  relative: Float64Array;
}

/** The filled fraction of an error bar: 0 at float32 rounding error, 1 at a relative error of 1. */
const getBarFraction = (relative: number) => Math.max(0, 1 + Math.log10(relative) / 8);

export const mountComparison: Mount<InitialState> = ({ root, initialState, channel }) => {
  const { absolute, relative } = initialState;
  const rows = initialState.tensors.map((row, i) => ({ ...row, i }));
  type Row = (typeof rows)[number];
  const columns: Column<Row>[] = [
    { title: "Tensor", value: (row) => row.tensor },
    {
      title: "Relative",
      help: "Over the size of the element plus the tensor's usual size",
      value: (row) => relative[row.i],
      cell: ({ i, differs }) => [
        formatNumber(relative[i], 2),
        createBar(getBarFraction(relative[i]), differs ? "var(--ortlab-error)" : undefined),
      ],
    },
    {
      title: "Largest difference",
      value: (row) => absolute[row.i],
      cell: (row) => formatNumber(absolute[row.i]),
    },
    { title: "Order", help: "In which the first model computes them", value: (row) => row.i },
    { title: "Op type", value: (row) => row.op_type },
    { title: "Node", value: (row) => row.node },
  ];
  const table = new Table<Row>({ title: "Order", descending: false }, (row) =>
    channel.set("tensor", row.tensor),
  );
  const markSelected = () => table.markSelected((row) => row.tensor === channel.get("tensor"));
  const mismatches = rows.filter((row) => row.differs);
  const listTensors = (filter: "all" | "differ") => {
    table.setData(columns, filter === "all" ? rows : mismatches);
    markSelected();
  };
  const options = { all: `All ${rows.length}`, differ: `${mismatches.length} that differ` };
  const onclick = () => channel.set("selection", [initialState.nan]);
  const hasMismatch = mismatches.length > 0 || initialState.nan !== null;
  setChildren(
    root,
    h(
      hasMismatch
        ? "div.ortlab-comparison-summary.ortlab-mismatch"
        : "div.ortlab-comparison-summary",
      h("span", { role: "status" }, initialState.summary),
      initialState.nan !== null && h("button", { onclick }, "Go to the NaN"),
      mismatches.length > 0 && createToggleGroup("Tensors", options, "all", listTensors),
    ),
    table.element,
  );
  listTensors("all");
  channel.watch("tensor", markSelected);
};
