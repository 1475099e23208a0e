/** The colors of execution providers and of copies between them, as in `widgets/placement.py`. */
import { h } from "./dom";

const CPU_COLOR = "#2160c4";
const DEVICE_COLORS = ["#27803b", "#a85b00", "#0b7285"];

/** Every color here has enough contrast for white text. */
export const COPY_COLOR = "#7c3aed";

/** `names` lists the providers in use, with the CPU last. */
export const getProviderColor = (name: string, names: string[]) =>
  name === "CPU" ? CPU_COLOR : DEVICE_COLORS[names.indexOf(name) % DEVICE_COLORS.length];

export const createTag = (text: string, color: string) =>
  h("span.ortlab-tag", { style: `background:${color}` }, text);
