package growth

import (
	"fmt"

	"github.com/residency/residency/tracker"
)

// A pattern is a way in which programs use buffers.
type pattern struct {
	name  string
	n     int
	trait trait

	// run prepares, calls start, works at size n, and returns its units of work. Each
	// unit should cost the same whatever n is.
	run func(w *world, n int) (units int)
}

func patterns() []pattern {
	all := []pattern{
		{"append-behind-kernels", 16, plain, appendBehindKernels},
		{"append-to-heads", 40, plain, appendToHeads},
		{"append-layers", 20, plain, cache{row: kib}.inLayers},
		{"append-layers-odd", 20, alignedTo(512), cache{row: 1001, unaligned: true}.inLayers},
		{"back-substitution", 60, plain, backSubstitution},
		{"trailing-matrix", 25, plain, trailingMatrix},

		{"ring-buffer", 200, plain, ringBuffer},
		{"random-ranges", 1000, plain, randomRanges(asIs)},
		{"random-ranges-unaligned", 1000, plain, randomRanges(tracker.Access.Unaligned)},
		{"misaligned-windows", 16, plain, misalignedWindows},

		{"halo-columns", 256, plain, haloOfColumns},
		{"halo-columns-granular", 256, granular, haloOfColumns},
		{"halo-rows", 128, plain, haloOfRows},
		{"halo-3d", 32, plain, haloInThreeDimensions},
		{"tiles-16-across", 640, plain, tilesReadOnHost(16)},
		{"tiles-17-across", 640, plain, tilesReadOnHost(17)},
		{"tiles-with-aprons", 4, plain, tilesWithAprons},
		{"one-column", 1 << 20 / 10, plain, everyNth(4)},
		{"every-other-element", 2 << 20 / 10, plain, everyNth(2)},
		{"zeroed-tile", 410, plain, zeroedTile},
		{"column-by-column", 100, plain, columnByColumn},
		{"rows-then-columns", 25, plain, rowsThenColumns},
		{"red-black", 32, plain, redBlack},
		{"multigrid", 64, plain, multigrid},

		{"repeated-rows", 4000, plain, repeatedRows(256)},
		{"equal-rows", 1639, plain, repeatedRows(1)},
		{"embeddings", 20, plain, embeddings},
		{"rows-by-index", 20, plain, rowsByIndex(64, false)},
		{"rows-by-index-evicting", 100, plain, rowsByIndex(64, true)},
		{"rows-by-index-singly", 1000, plain, rowsByIndex(1, true)},
		{"rows-between-ranges", 200, plain, rowsBetweenRanges},
		{"tasks-on-rows", 200, plain, tasksOnRows},
		{"grow-together", 100, granular, growTogether},
		{"updates-between-scans", 200, plain, updatesBetweenScans},
		{"many-holds", 300, plain, manyHolds},
		{"small-then-large", 1024, plain, smallThenLarge(4, 6)},
		{"small-then-large-granular", 1024, granular, smallThenLarge(4, 6)},
		{"small-then-large-at-first", 1024, plain, smallThenLarge(4, 0)},
		{"small-then-large-many-granular", 1024, granular, smallThenLarge(16, 6)},

		{"crowd-of-readers", 100, plain, crowdOnOneRange(0)},
		{"crowd-of-writers", 1000, plain, crowdOnOneRange(1)},
		{"crowd-of-both", 200, plain, crowdOnOneRange(4)},
		{"crowd-behind-one-reader", 200, plain, writersBehindOneReader},
		{"crowd-waits-for-room", 100, plain, crowdWaitsForRoom},
		{"async-part-and-whole", 400, plain, partThenWhole},

		{"tasks-part-and-whole", 400, plain, tasksOnParts(partAndWhole)},
		{"tasks-append", 400, plain, tasksOnParts(rowAndPrefix)},
		{"tasks-sliding", 400, plain, tasksOnParts(slidingUpdate)},
		{"tasks-readers-then-writers", 400, plain, tasksOnParts(readersThenWriters)},
		{"tasks-writers-then-readers", 400, plain, tasksOnParts(writersThenReaders)},
		{"tasks-priorities-apart", 400, plain, tasksOfRisingPriorities(func(n int) int { return n })},
		{"tasks-priorities-chained", 400, plain, tasksOfRisingPriorities(func(int) int { return 2 })},
		{"acquires-behind-a-task", 400, plain, acquiresBehindTasks(false)},
		{"acquires-that-give-up", 400, plain, acquiresBehindTasks(true)},
		{"tasks-columns", 200, plain, tasksOnColumns},
		{"task-of-repeated-rows", 2000, plain, oneTask(10)},
		{"task-of-distinct-rows", 2000, plain, oneTask(1)},
	}
	all = append(all, appendPatterns()...)
	all = append(all, windowPatterns()...)
	all = append(all, evictionPatterns()...)
	all = append(all, diskPatterns()...)
	return append(all, setPatterns()...)
}

func appendPatterns() (all []pattern) {
	for _, v := range []struct {
		name string
		cache
	}{
		{"device", cache{row: page}},
		{"device-odd", cache{row: page - 12}},
		{"device-unaligned", cache{row: page - 12, unaligned: true}},
		{"host", cache{row: page, onHost: true}},
		{"host-odd", cache{row: page - 12, onHost: true}},
	} {
		short := v.cache
		short.row -= 3 * kib
		all = append(all,
			pattern{"append-" + v.name, 60, plain, v.inLargeBuffer},
			pattern{"append-granular-" + v.name, 60, granular, v.inLargeBuffer},
			pattern{"append-tight-" + v.name, 20, plain, v.inTightBudget},
			pattern{"append-resident-" + v.name, 500, plain, short.inResidentBuffer},
		)
	}
	return all
}

func windowPatterns() (all []pattern) {
	for _, v := range []struct {
		name string
		window
	}{
		{"forward", window{step: page}},
		{"backward", window{step: page, backward: true}},
		{"odd", window{step: page - 12}},
		{"unaligned", window{step: page - 12, unaligned: true}},
	} {
		all = append(all,
			pattern{"window-" + v.name, 30, plain, v.byWidth},
			pattern{"window-granular-" + v.name, 30, granular, v.byWidth},
			pattern{"window-tight-" + v.name, 300, plain, v.inRoomForFour},
		)
		if v.step != page && !v.unaligned {
			continue // each step needs a replica of its own
		}
		for _, sixteenths := range []int{17, 24, 32, 33, 40, 49} {
			all = append(all, pattern{fmt.Sprint("window-room-", sixteenths, "-16ths-", v.name), 700, plain, v.inRoomFor(sixteenths)})
		}
	}
	return all
}

func setPatterns() (all []pattern) {
	for _, v := range []struct {
		name string
		trait
	}{{"plain", plain}, {"pinning", pinning}, {"granular", granular}} {
		all = append(all,
			pattern{"gather-" + v.name, 200, v.trait, gather(page)},
			pattern{"gather-odd-" + v.name, 200, v.trait, gather(1000)},
			pattern{"gather-evict-" + v.name, 200, v.trait, gatherAndEvict},
			pattern{"scatter-evict-" + v.name, 200, v.trait, scatterAndEvict},
			pattern{"scatter-read-all-" + v.name, 200, v.trait, scatterAndRead(true)},
			pattern{"scatter-read-rows-" + v.name, 200, v.trait, scatterAndRead(false)},
		)
	}
	return all
}
