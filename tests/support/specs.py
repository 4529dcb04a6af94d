"""A format that is in no library: five bits in two planes, one shuffled, under two levels of scales."""

import qdsl

TEXT = """
layout shuffled = (R r:4) (C h:2 i:8) -> C R i r h
type e2m2 = float(exp = 2, man = 2)

format mine {
  outer: f32 per tensor = max(amax(x), 1e-30) / (448 * largest(e2m2))
  scale: e4m3 round up per 1x16 in by_group = max(amax(x) / largest(e2m2) / outer, 0.002)
  data:  e2m2 = x / (scale * outer)
  plane sign = data[4:5]
  plane rest = data[0:4] in shuffled
  decode = data * (scale * outer)
}
"""
MINE = qdsl.parse(TEXT)
