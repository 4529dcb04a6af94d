// What kernels are built from, on any target. Include the target's header first.
#pragma once

#define INFINITE __builtin_bit_cast(float, 0x7f800000)  // a constant to every compiler, so tables may hold it

DEVICE u64 lesser(u64 a, u64 b) { return a < b ? a : b; }
DEVICE u64 greater(u64 a, u64 b) { return a > b ? a : b; }
DEVICE i32 clamp_int(i32 v, i32 low, i32 high) { return v < low ? low : v > high ? high : v; }

#include <access.h>
#include <lines.h>
#include <arithmetic.h>
#include <division.h>
#include <reductions.h>
#include <groups.h>
#include <unpacking.h>
