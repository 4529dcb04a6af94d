// Groups of rows: the table of where each begins, and the search for a thread block's own.
#pragma once

DEVICE u64 from_lane(u64 v, u32 lane) { return u64(shuffle(v >> 32, lane)) << 32 | shuffle(v, lane); }

// Replaces each of a thread's values by those of all earlier threads, combined, and gives those of all in `totals`.
template <int LANES, int TEAM, int COUNT, class T, class Combine> DEVICE void scan(T* v, T* totals, Combine combine) {
  SHARED T of_waves[COUNT][TEAM / LANES];
  const u32 lane = thread_index() % LANES, wave = thread_index() / LANES;
  UNROLL for (int i = 0; i < COUNT; i++) {
    UNROLL for (u32 step = 1; step < LANES; step *= 2) {
      const T earlier = from_lane(v[i], (lane - step) % LANES);
      if (lane >= step) v[i] = combine(earlier, v[i]);
    }
    if (lane == LANES - 1) of_waves[i][wave] = v[i];
    const T earlier = from_lane(v[i], (lane - 1) % LANES);
    v[i] = lane ? earlier : 0, totals[i] = 0;
  }
  barrier();
  UNROLL for (int i = 0; i < COUNT; i++)
    UNROLL for (u32 other = 0; other < TEAM / LANES; other++) {
      if (other == wave) v[i] = combine(totals[i], v[i]);
      totals[i] = combine(totals[i], of_waves[i][other]);
    }
}

// Every thread block finds the table's last line, and the first fills it. `add(line, rows)` adds a group's sizes to a
// line, whose first entry counts rows. Each thread takes a run of groups, and sums them before it knows their place.
template <int LANES, int TEAM, int COLUMNS, class Add>
DEVICE void locate_groups(u64* table, u64* totals, const u8* offsets, u32 count, u64 all_rows, Add add) {
  const u32 share = (count + TEAM - 1) / TEAM, first = thread_index() * share, last = lesser(first + share, count);
  const auto end_of = [=](u32 group) { return read_offset(offsets, group, all_rows); };
  const auto add_next = [=](u64* line, u32 group) { add(line, greater(end_of(group), line[0]) - line[0]); };
  u32 begin = 0, end;
  NO_UNROLL for (u32 group = first; group < last; group++) begin = greater(begin, end_of(group));
  scan<LANES, TEAM, 1>(&begin, &end, [](u32 a, u32 b) { return a > b ? a : b; });

  u64 line[COLUMNS] = {begin};
  NO_UNROLL for (u32 group = first; group < last; group++) add_next(line, group);
  scan<LANES, TEAM, COLUMNS - 1>(line + 1, totals + 1, [](u64 a, u64 b) { return a + b; });
  line[0] = begin, totals[0] = end;
  if (workgroup_x() != 0) return;
  NO_UNROLL for (u32 group = first; group < last; add_next(line, group++))
    UNROLL for (int i = 0; i < COLUMNS; i++) table[u64(group) * COLUMNS + i] = line[i];
  if (thread_index() == 0)
    UNROLL for (int i = 0; i < COLUMNS; i++) table[u64(count) * COLUMNS + i] = totals[i];
}

// The last of `count` lines of a table whose first entry is at most `number`. Each lane tries one at a time.
template <int LANES, int COLUMNS> DEVICE u32 find_group(const u64* table, u32 count, u64 number) {
  u32 low = 0;
  while (count > 1) {
    const u32 step = (count + LANES - 1) / LANES, own = thread_index() % LANES * step;
    const u32 passed = (count_lanes(own < count && table[u64(low + own) * COLUMNS] <= number) - 1) * step;
    low += passed, count = lesser(step, count - passed);
  }
  return low;
}

// Zeros in the bytes from `begin` to `end`, by at least 16 threads, of which this is number `own`.
DEVICE void clear_bytes(u8* bytes, u64 begin, u64 end, u32 own, u32 threads) {
  const u32 zeros[4] = {};
  const u64 first = lesser(begin + -u64(bytes + begin) % 16, end), last = end - (end - first) % 16;
  if (begin + own < first) store<1, 1>(bytes + begin + own, zeros);
  for (u64 n = first + own * 16; n < last; n += threads * 16) store<16, 16>(bytes + n, zeros);
  if (last + own < end) store<1, 1>(bytes + last + own, zeros);
}
