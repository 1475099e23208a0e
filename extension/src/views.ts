import type { Mount } from "./base/channel";
import { mountGraph } from "./graph/view";
import { mountComparison } from "./linked/comparison";
import { mountGroup } from "./linked/group";
import { mountProfile } from "./profile/view";
import { mountTensors } from "./tensor/view";

/** Each view, under the `kind` of its Python class. */
export const views: Record<string, Mount> = {
  graph: mountGraph,
  comparison: mountComparison,
  profile: mountProfile,
  group: mountGroup,
  tensor: mountTensors,
};
