// The schedule for large transposes: it reads a few long rows at a time, and scatters whole lines.
//
// Memory delivers a few sequential streams at nearly full speed, and takes non-temporal stores of whole lines in almost
// any order. So the copy is seen as matrices whose rows are contiguous in the source and whose columns are so in the
// destination. Either side may stand for several axes. A block is the rows that fill one line of each column, and a
// band is a few blocks.
//
// A column seldom starts on a line. If all columns start equally far into one, the blocks are skewed: they start at the
// first row that is on a line, and block 0 takes the rows left over at both ends. Otherwise each line is joined from
// two blocks. Either way the line at the seam between two columns is put together from the end of one and the start of
// the other.
//
// Example: 64 planes of float32 become pixels, 16 bytes into a line. A column is one pixel, and a line holds 16 rows.
//
//   block   0                           1        2        3
//   rows    60..63 and 0..11            12..27   28..43   44..59
//   line    60..63 of the pixel before, whole    whole    whole
//           then 0..11 of this one
//
// An element of a line or more needs no transposing. Then a block is one row, and the same seams lie between elements.
//
// Direct bands are written straight from registers. A tile is a band across a chunk of the columns, and the next tile
// is prefetched meanwhile. A block that is to be joined is carried to the next band.
//
// On AVX2 that is slow for casts, for joins, and for columns that lie a multiple of 512 bytes apart, which compete for
// the memory's banks unless each gets a long run at once. There a direct band of wide elements or of few columns is
// written in runs: eight blocks of a few columns go to a small buffer, and from there to memory column by column.
//
// Staged bands serve the rest, where reading and writing must take turns more often. A tile is a strip: up to 256
// columns of a band of eight blocks. It is read row by row. Each group of rows that fills a lane is transposed inside
// the lanes, and stored in a buffer as it is. While the next strip is read, this one is written column by column: a
// line is four lanes, from four groups. A band whose lines are joined reads one block of the band before again.
//
// Example: a group of float32 is 4 rows. Its first 8 columns are staged as 4 vectors, and so are the next 8.
//
//   group 0, rows 0..3   | c0 c4 | c1 c5 | c2 c6 | c3 c7 | c8 c12 | ...      the first line of column 5 is the
//   group 1, rows 4..7   | c0 c4 | c1 c5 | c2 c6 | c3 c7 | c8 c12 | ...      fourth lane of groups 0 to 3
#pragma once

#include <memory>

#include "line_copy.h"
#include "schedule.h"

namespace restride {

// Null if the copy is not of this kind.
std::unique_ptr<Schedule> banded_schedule(const LineCopy& copy, const Machine& machine);

}  // namespace restride
