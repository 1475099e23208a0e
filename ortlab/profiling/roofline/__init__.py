"""The roofline model: what each node costs, and how fast this machine could run it.

`flop_counts` has a formula for each op type, `node_costs` applies them to a profiled graph, and
`machine_limits` measures the machine. `estimates` combines the two.
"""
