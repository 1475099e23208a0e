/** The zero-centered color scale. */

export type Rgb = [number, number, number];

export const NAN_COLOR: Rgb = [255, 0, 255];
export const INFINITY_COLOR: Rgb = [0, 200, 83];
/** A value of this many times the scale's limit is an outlier, and has the scale's last color. */
export const OUTLIER_FACTOR = 10;

// From a negative outlier, through -limit, zero and +limit, to a positive outlier.
const LIGHT_STOPS: Rgb[] = [
  [8, 10, 60],
  [33, 102, 172],
  [128, 184, 216],
  [250, 250, 250],
  [246, 190, 110],
  [196, 106, 8],
  [60, 30, 0],
];
const DARK_STOPS: Rgb[] = [
  [225, 255, 255],
  [88, 176, 255],
  [38, 92, 158],
  [24, 27, 33],
  [146, 92, 26],
  [255, 172, 60],
  [255, 252, 190],
];

export function getValueColor(value: number, limit: number, dark: boolean): Rgb {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? NAN_COLOR : INFINITY_COLOR;
  const ratio = Math.abs(value) / limit;
  const distance =
    ratio <= 1 ? 2 * ratio : 2 + Math.min(1, Math.log(ratio) / Math.log(OUTLIER_FACTOR));
  const position = 3 + Math.sign(value) * distance;
  const stop = Math.min(5, Math.floor(position));
  const [from, to] = (dark ? DARK_STOPS : LIGHT_STOPS).slice(stop);
  const interpolate = (i: number) => from[i] + (to[i] - from[i]) * (position - stop);
  return [interpolate(0), interpolate(1), interpolate(2)];
}

export const toCssColor = ([red, green, blue]: Rgb, alpha = 1) =>
  `rgb(${red} ${green} ${blue} / ${alpha})`;
