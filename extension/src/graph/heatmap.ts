/** Per-node values from Python that color the graph, aggregated over collapsed boxes. */
import { formatDuration, formatNumber } from "../components/number_format";
import type { Graph, Item } from "./graph";

export interface Colors {
  label: string;
  unit: string;
  total: boolean;
  revision: number;
  /** Little-endian int32 item indices, and a float64 value for each. */
  items: ArrayBufferView;
  values: ArrayBufferView;
}

const toDataView = ({ buffer, byteOffset, byteLength }: ArrayBufferView) =>
  new DataView(buffer, byteOffset, byteLength);

export class Heatmap {
  readonly hasNegatives: boolean;
  readonly hasNonFinite: boolean;
  private readonly values = new Map<Item, number>();

  constructor(
    graph: Graph,
    readonly colors: Colors,
  ) {
    const [items, values] = [toDataView(colors.items), toDataView(colors.values)];
    for (let index = 0; index < items.byteLength / 4; index++) {
      const item = graph.items[items.getInt32(4 * index, true)];
      this.values.set(item, values.getFloat64(8 * index, true));
    }
    const finite = [...this.values.values()].filter(Number.isFinite);
    this.hasNegatives = finite.some((value) => value < 0);
    this.hasNonFinite = finite.length < this.values.size;
    const aggregate = colors.total ? addValues : maxByMagnitude;
    // A Loop has its own value, which is aggregated with those of its body.
    for (const item of graph.items.toReversed()) {
      if (!item.children.length) continue;
      const subtotals = [item, ...item.children].flatMap((member) => this.values.get(member) ?? []);
      if (subtotals.length) this.values.set(item, subtotals.reduce(aggregate));
    }
  }

  getValue(item: Item): number | undefined {
    return this.values.get(item);
  }

  /** The value that sets an item's color: per repeat, or a stack's sum would dominate the scale. */
  getIntensity(item: Item): number | undefined {
    const value = this.getValue(item);
    return value !== undefined && this.colors.total ? value / item.repeats : value;
  }

  /** The largest finite magnitude among `items`. */
  getMaxMagnitude(items: Item[]): number {
    const magnitudes = items.map((item) => Math.abs(this.getIntensity(item) ?? 0));
    return magnitudes.filter(Number.isFinite).reduce((a, b) => Math.max(a, b), 0);
  }

  formatValue(value: number): string {
    const { unit } = this.colors;
    if (unit === "s" && Number.isFinite(value)) return formatDuration(value);
    return `${formatNumber(value)} ${unit}`.trim();
  }
}

/** Maps `value` to [-1, 1], or to NaN if it is not finite. The square root separates small values. */
export const normalizeValue = (value: number, scale: number) =>
  Number.isFinite(value)
    ? value && Math.sign(value) * Math.min(1, Math.sqrt(Math.abs(value) / scale))
    : NaN;

const addValues = (a: number, b: number) => a + b;
const maxByMagnitude = (a: number, b: number) =>
  Number.isNaN(a) || Math.abs(a) >= Math.abs(b) ? a : b;
