/** Number formatting. */

export function formatNumber(value: number, digits = 3): string {
  if (!Number.isFinite(value) || value === 0) return String(value);
  const magnitude = Math.abs(value);
  if (magnitude >= 1e6 || magnitude < 1e-3)
    return value.toExponential(digits - 1).replace(/\.?0*e/, "e");
  return String(magnitude >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

/** The significant digits that `formatNumber` needs to distinguish values from `low` to `high`. */
export function getPrecision(low: number, high: number): number {
  const ratio = Math.max(-low, high) / 2 / (high / 2 - low / 2);
  return high > low ? Math.min(17, 3 + Math.ceil(Math.log10(ratio))) : 3;
}

export function formatDuration(seconds: number, digits = 3): string {
  if (seconds === 0) return "0";
  const magnitude = Math.abs(seconds);
  const [scale, unit] = magnitude >= 1 ? [1, "s"] : magnitude >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${formatNumber(seconds * scale, digits)} ${unit}`;
}

export const formatPercent = (fraction: number) =>
  `${(100 * fraction).toFixed(fraction < 0.0995 ? 1 : 0)}%`;

// `toLocaleString` would construct a formatter on every call.
const integerFormat = new Intl.NumberFormat("en");
export const formatInteger = (number: number) => integerFormat.format(number);

export const formatCount = (number: number, noun: string, plural = `${noun}s`) =>
  `${formatInteger(number)} ${number === 1 ? noun : plural}`;

/** At most about `maxCount` round values from `low` to `high`. */
export function computeTicks(low: number, high: number, maxCount: number): number[] {
  const minStep = high / Math.max(2, maxCount) - low / Math.max(2, maxCount);
  if (!(minStep > 0)) return [low];
  const power = 10 ** Math.floor(Math.log10(minStep));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= minStep * 0.999)!;
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step) - first + 1;
  return Array.from({ length }, (_, i) => Number(((first + i) * step).toPrecision(14)));
}
