/** Helpers for numbers, arrays and maps that the standard library lacks. */

/** Limits `value` to the range from `min` to `max`. If `min` > `max`, returns `min`. */
export const clamp = (value: number, min: number, max: number) =>
  Math.max(min, Math.min(max, value));

export const sumBy = <T>(items: T[], getValue: (item: T) => number) =>
  items.reduce((sum, item) => sum + getValue(item), 0);

/** The value of `key` in `map`, which `create` supplies on first use. */
export function getOrInsert<K, V>(map: Map<K, V>, key: K, create: () => NoInfer<V>): V {
  if (!map.has(key)) map.set(key, create());
  return map.get(key)!;
}
