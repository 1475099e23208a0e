/** Which provider ran each node, and the copies between them. Absent if all ran on the CPU. */
import { getProviderColor } from "../base/providers";
import { sumBy } from "../base/util";
import { filterDefined, type Graph, type Item, type Tensor } from "./graph";

/** The payload from `ortlab.widgets.graph.placement_overlay`. */
export interface PlacementOverlay {
  revision: number;
  names: string[];
  /** One byte per item: 0, or an index into `names` plus one. */
  providers: ArrayBufferView;
  copies: (Omit<Copy, "item" | "endpoints"> & {
    item: number;
    edges: [tensor: number, consumers: number[]][];
  })[];
}

export interface Copy {
  name: string;
  tensor: string;
  type: string;
  direction: [from: string, to: string];
  seconds: number;
  /** The copy node or, in the original model, the tensor's producer. */
  item: Item;
  /** The producer and the consumers. */
  endpoints: Item[];
}

export interface ProviderNodes {
  name: string;
  color: string;
  nodes: Item[];
}

export const sumSeconds = (copies: Copy[]) => sumBy(copies, ({ seconds }) => seconds);

export class Placement {
  /** For each copied tensor, the consumers of the copy. */
  readonly copyConsumers = new Map<Tensor, Item[]>();
  /** Keyed by the item whose label lists them. */
  readonly copies: Map<Item, Copy[]>;
  private readonly names: string[];
  private readonly providers: Uint8Array;

  constructor(graph: Graph, { names, providers, copies }: PlacementOverlay) {
    this.names = names;
    this.providers = new Uint8Array(providers.buffer, providers.byteOffset, providers.byteLength);
    const resolved = copies.map(({ item, edges, ...fields }): Copy => {
      const endpoints = edges.flatMap(([index, indices]) => {
        const tensor = graph.tensors[index];
        const consumers = indices.map((itemIndex) => graph.items[itemIndex]);
        this.copyConsumers.set(tensor, [...(this.copyConsumers.get(tensor) ?? []), ...consumers]);
        return filterDefined([tensor.producer, ...consumers]);
      });
      return { ...fields, item: graph.items[item], endpoints };
    });
    this.copies = Map.groupBy(resolved, ({ item }) => item);
  }

  getProvider(item: Item): string | undefined {
    return this.names[this.providers[item.index] - 1];
  }

  groupByProvider(nodes: Item[]): ProviderNodes[] {
    const groups = Map.groupBy(nodes, (node) => this.getProvider(node));
    const names = this.names.filter((name) => groups.has(name));
    const getColor = (name: string) => getProviderColor(name, this.names);
    return names.map((name) => ({ name, color: getColor(name), nodes: groups.get(name)! }));
  }

  /** The copies that lead to or from any of `nodes`, the slowest first. */
  findAdjacentCopies(nodes: Item[]): Copy[] {
    const nodeSet = new Set(nodes);
    const isAdjacent = (copy: Copy) => [copy.item, ...copy.endpoints].some((n) => nodeSet.has(n));
    const copies = [...this.copies.values()].flat().filter(isAdjacent);
    return copies.sort((a, b) => b.seconds - a.seconds);
  }
}
