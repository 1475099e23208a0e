/** A view's only interface to its host: a widget, an exported page or the server. */
export interface Channel {
  /** Whether a Python process is connected. An exported page has only stored replies. */
  isLive: boolean;
  /** Reports whether the view is stale, waiting or disconnected. A pane shares its group's. */
  statusBar?: HTMLElement;
  /** Calls the Python method named `method`. The reply is delayed while the kernel is busy. */
  request<T>(method: string, parameters?: object): Promise<T>;
  /** Reads state that is synchronized with the Python trait `name`. */
  get<T>(name: string): T;
  set(name: string, value: unknown): void;
  /** Calls `listener` after each change, from either side, until the view is closed. */
  watch(name: string, listener: () => void): void;
  /** Renders another widget in `element`, as a pane of this one. Only a widget can. */
  renderPane?(reference: string, element: HTMLElement): Promise<void>;
}

export interface Context<InitialState> {
  root: HTMLElement;
  /**
   * The result of Python's `get_initial_state()`. It is pushed, so a busy kernel cannot delay it.
   */
  initialState: InitialState;
  channel: Channel;
  /** Aborted when the view is closed. */
  signal: AbortSignal;
}

/** Renders into `root`, and returns after the first frame. */
export type Mount<InitialState = never> = (context: Context<InitialState>) => void | Promise<void>;

const TYPED_ARRAYS = {
  int8: Int8Array,
  uint8: Uint8Array,
  int16: Int16Array,
  uint16: Uint16Array,
  int32: Int32Array,
  uint32: Uint32Array,
  int64: BigInt64Array,
  uint64: BigUint64Array,
  float32: Float32Array,
  float64: Float64Array,
};

/** The inverse of `ortlab.widgets.rpc.encode_message`. */
export function decodeMessage<T>(buffers: ArrayBufferView[]): T {
  const text = new TextDecoder().decode(buffers[0]);
  if (buffers.length === 1) return JSON.parse(text) as T;
  return JSON.parse(text, (_, value: { $array?: [keyof typeof TYPED_ARRAYS, number] } | null) => {
    if (!Array.isArray(value?.$array)) return value;
    const [type, index] = value.$array;
    const { buffer, byteOffset, byteLength } = buffers[index];
    // `slice` copies into an aligned buffer; `byteOffset` may be unaligned.
    return new TYPED_ARRAYS[type](buffer.slice(byteOffset, byteOffset + byteLength) as ArrayBuffer);
  }) as T;
}
