/** What `ortlab.widgets.profile` sends. */
import type { Category } from "../base/op_colors";

/** `ortlab.profiling.roofline.estimates.Estimate`. */
export interface Estimate {
  flops?: number | null;
  bytes?: number | null;
  gflops_per_second?: number | null;
  gigabytes_per_second?: number | null;
  peak_gflops_per_second?: number | null;
  peak_gigabytes_per_second?: number | null;
  limit_seconds?: number | null;
  bound?: string | null;
  headroom_seconds?: number | null;
  cost_note?: string | null;
}

/** `ortlab.transforms.headroom.HeadroomRow`. `members` are indices into `InitialState.nodes`. */
export interface HeadroomRow extends Estimate {
  kind: "node" | "op type" | "chain";
  label: string;
  instance_count: number;
  members: number[];
  sources: string[];
  seconds: number;
  has_cell: boolean;
}

/** `ortlab.profiling.profile.NodeTime`. A node that only the earlier profile has lacks the rest. */
export interface NodeTime extends Estimate {
  name: string;
  op_type: string;
  sources: string[];
  seconds: number | null;
  before?: number;
  spread?: number;
  calls?: number;
  input_shapes?: string[];
  output_shapes?: string[];
  provider?: string;
  /** Only a node that copies a tensor between devices has this. */
  copy?: { tensor: string; target: string };
  parent?: string | null;
  batches?: number | null;
  thread_use?: number | null;
  imbalance?: number | null;
  outside_seconds?: number | null;
  hint?: string | null;
}

/** Spans sorted by start, in microseconds. `node` is an index into `InitialState.nodes`. */
export interface Lane {
  label: string;
  start: Float64Array;
  length: Float32Array;
  node: Uint32Array;
  run: Uint32Array;
  /** Only a thread's lane has these. `slow` marks a batch that dominates its call. */
  batches?: { begin: Float64Array; end: Float64Array; slow: Uint8Array };
}

export interface Spans {
  length: number;
  lanes: Lane[];
}

export interface InitialState {
  seconds: number;
  before: number | null;
  runs: number;
  threads: number;
  dropped: string[];
  loadWarning: string | null;
  /** Devices first. Empty if all ran on the CPU. */
  providers: string[];
  /** By op type. */
  categories: Record<string, Category | undefined>;
  nodes: NodeTime[];
  /** How many runs the timeline has, and which of them is the median. */
  recordedRuns: number;
  medianRun: number;
  spans: Spans;
}

export interface SweepPoint {
  batches: number;
  median: number;
  /** The quartiles. */
  lower: number;
  upper: number;
}
