package growth

import (
	"math/rand/v2"

	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

// This file has the patterns of many small ranges or buffers.

// scattered returns some sets of n rows each, in no order and with no row twice.
func scattered(sets, n, row int, access func(lo, hi int) tracker.Access) [][]tracker.Access {
	all := make([][]tracker.Access, sets)
	for i, r := range rand.New(rand.NewPCG(1, 2)).Perm(2 * sets * n)[:sets*n] {
		all[i/n] = append(all[i/n], access(r*row, (r+1)*row))
	}
	return all
}

// rowsCross says that some rows cross the link once. With pinned staging to pack them
// in, they do so in a few large copies.
func (w *world) rowsCross(rows, row int) {
	w.leastOverLink(rows * row)
	if w.counters[0].info.Pinning != device.PinNone {
		w.atMost(linkCopies, 16+rows/32)
	}
}

// gather reads n scattered rows as one set.
func gather(row int) func(*world, int) int {
	return func(w *world, n int) int {
		gpu, table := w.attach(roomy), w.bytes(2*n*row)
		set := scattered(1, n, row, table.Read)[0]
		w.start()
		w.useAll(gpu, set...)
		w.rowsCross(n, row)
		return n
	}
}

// gatherAndEvict reads three sets in a budget that holds one and a half.
func gatherAndEvict(w *world, n int) int {
	gpu, table := w.attach(n*page*3/2), w.bytes(6*n*page)
	sets := scattered(3, n, page, table.Read)
	w.start()
	for _, set := range sets {
		w.useAll(gpu, set...)
	}
	w.rowsCross(3*n, page)
	return 3 * n
}

// scatterAndEvict is the same with sets that write, so that eviction writes back.
func scatterAndEvict(w *world, n int) int {
	gpu, table := w.attach(n*page*3/2), w.bytes(6*n*page)
	sets := scattered(3, n, page, table.Write)
	w.start()
	for _, set := range sets {
		w.useAll(gpu, set...)
	}
	w.check(gpu.Evict(w.ctx, table))
	w.rowsCross(3*n, page)
	return 3 * n
}

// scatterAndRead writes a set on the device. The host then reads the whole table, or
// the same set.
func scatterAndRead(whole bool) func(*world, int) int {
	return func(w *world, n int) int {
		gpu, table := w.attach(roomy), w.bytes(2*n*page)
		writes, reads := scattered(1, n, page, table.Write)[0], scattered(1, n, page, table.Read)[0]
		if whole {
			reads = []tracker.Access{table.Read(0, table.Len())}
		}
		w.start()
		w.useAll(gpu, writes...)
		w.useAll(w.host, reads...)
		w.rowsCross(n, page)
		return n
	}
}

// repeated returns n reads that name only some distinct rows.
func repeated(w *world, n, distinct int) []tracker.Access {
	rows := scattered(1, distinct, kib, w.bytes(2*distinct*kib).Read)[0]
	set := make([]tracker.Access, n)
	for i := range set {
		set[i] = rows[i%distinct]
	}
	w.leastOverLink(distinct * kib)
	return set
}

func repeatedRows(distinct int) func(*world, int) int {
	return func(w *world, n int) int {
		gpu, set := w.attach(roomy), repeated(w, n, distinct)
		w.start()
		w.useAll(gpu, set...)
		return n
	}
}

// embeddings looks up n batches of rows, of which a few are far more popular than the
// rest.
func embeddings(w *world, n int) int {
	const rows, row, batch = 1 << 14, 512, 64
	gpu, table := w.attach(roomy), w.bytes(rows*row)
	popular := rand.NewZipf(rand.New(rand.NewPCG(1, 2)), 1.1, 1, rows-1)
	set, seen := make([]tracker.Access, batch), map[int]bool{}
	w.start()
	for range n {
		for i := range set {
			r := int(popular.Uint64()) * 7919 % rows // popular rows are not neighbours
			set[i], seen[r] = table.Read(r*row, (r+1)*row), true
		}
		w.useAll(gpu, set...)
	}
	w.leastOverLink(len(seen) * row)
	return n * batch
}

// updatesBetweenScans is a table that the host changes a record at a time, and that the
// device scans after each change.
func updatesBetweenScans(w *world, n int) int {
	const record = 100
	gpu := w.attach(roomy)
	table := w.resident(gpu, 2*n*record)
	updates := scattered(1, n, record, table.ReadWrite)[0]
	w.start()
	for _, update := range updates {
		w.use(w.host, update)
		w.use(gpu, table.Read(0, table.Len()))
	}
	w.leastOverLink(n * record)
	return n
}

// manyHolds fixes the addresses of n pages, as for a table of pointers.
func manyHolds(w *world, n int) int {
	gpu, buf := w.attach(roomy), w.bytes(2*n*kib)
	pages, holds := scattered(1, n, kib, buf.Read)[0], make([]*tracker.Hold, n)
	w.start()
	for i, a := range pages {
		var err error
		holds[i], err = gpu.Hold(w.ctx, a)
		w.check(err)
	}
	for _, a := range pages {
		w.use(gpu, a)
	}
	for _, h := range holds {
		w.check(h.Release(w.ctx))
	}
	w.leastOverLink(n * kib)
	return n
}

// smallThenLarge fills the budget with n small buffers. It then keeps one in eight of
// them hot, while it cycles through some large ones that total half the budget. All
// that is in use fits, so once it has settled, next to nothing should move. With no
// rounds to warm up, each large one should move once.
func smallThenLarge(larges, warmUp int) func(*world, int) int {
	return func(w *world, n int) int {
		const rounds = 6
		gpu := w.attach(n * page)
		var hot, large []*tracker.Buffer[byte]
		for i := range n {
			if buf := w.resident(gpu, page); i%8 == 0 {
				hot = append(hot, buf)
			}
		}
		for range larges {
			large = append(large, w.bytes(n*page/2/larges))
		}
		for i := range (warmUp + rounds) * larges {
			if i == warmUp*larges {
				w.start()
			}
			for _, buf := range hot {
				w.use(gpu, buf.Read(0, page))
			}
			buf := large[i%larges]
			w.use(gpu, buf.Read(0, buf.Len()))
		}
		if warmUp == 0 {
			w.leastOverLink(n * page / 2)
		} else {
			w.atMost(bytesOverLink, n*page/8)
		}
		return rounds * larges * (len(hot) + 1)
	}
}
