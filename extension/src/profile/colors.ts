import type { Swatch } from "../base/op_colors";
import { COPY_COLOR, createTag, getProviderColor } from "../base/providers";
import type { NodeTime } from "./types";

export const SLOW_BATCH_SWATCH: Swatch = { fill: "#ffc233", text: "#10151c" };

const COPY_GROUP = "copies";

/** The node's provider, or `COPY_GROUP` if it copies a tensor between devices. */
export const getProviderGroup = ({ copy, provider }: NodeTime) =>
  copy ? COPY_GROUP : (provider ?? "");

export const createProviderTag = (group: string, providers: string[], text = group) =>
  createTag(text, group === COPY_GROUP ? COPY_COLOR : getProviderColor(group, providers));
