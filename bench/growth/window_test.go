package growth

import (
	"math/rand/v2"

	"github.com/residency/residency/tracker"
)

// This file has the patterns whose range moves.

// A window is a range that moves by one step at a time.
type window struct {
	step      int // bytes
	unaligned bool
	backward  bool
}

func (v window) slide(w *world, budget, width, steps int) int {
	gpu, buf := w.attach(budget), w.bytes((width+steps)*v.step)
	w.start()
	for i := range steps {
		if v.backward {
			i = steps - i
		}
		a := buf.Read(i*v.step, (i+width)*v.step)
		if v.unaligned {
			a = a.Unaligned()
		}
		w.use(gpu, a)
	}
	w.leastOverLink((width + steps - 1) * v.step)
	return steps
}

func (v window) byWidth(w *world, n int) int       { return v.slide(w, roomy, n, 4*n) }
func (v window) inRoomForFour(w *world, n int) int { return v.slide(w, 4*64*v.step, 64, n) }

// inRoomFor slides far, so that the first replica, which has no headroom, counts for little.
func (v window) inRoomFor(sixteenths int) func(*world, int) int {
	return func(w *world, n int) int { return v.slide(w, sixteenths*4*v.step, 64, n) }
}

// ringBuffer is a stream: the host writes each block, and the device reads the last
// sixteen, which wrap around the end of the buffer.
func ringBuffer(w *world, n int) int {
	const blocks, width = 64, 16
	gpu, ring := w.attach(roomy), w.bytes(blocks*page)
	w.start()
	for i := range n {
		end := i%blocks + 1
		w.use(w.host, ring.Write((end-1)*page, end*page))
		wrapped := max(0, min(i+1, width)-end)
		w.useAll(gpu, ring.Read((blocks-wrapped)*page, blocks*page), ring.Read(max(0, end-width)*page, end*page))
	}
	w.leastOverLink(n * page)
	return n
}

// randomRanges reads ranges of a resident buffer that start at any byte.
func randomRanges(option func(tracker.Access) tracker.Access) func(*world, int) int {
	return func(w *world, n int) int {
		gpu, random := w.attach(roomy), rand.New(rand.NewPCG(1, 2))
		buf := w.resident(gpu, mib)
		w.start()
		for range n {
			lo := random.IntN(mib - 16*kib)
			w.use(gpu, option(buf.Read(lo, lo+1+random.IntN(16*kib))))
		}
		w.leastOverLink(0)
		return n
	}
}

func asIs(a tracker.Access) tracker.Access { return a }

// misalignedWindows reads eight windows that each need a replica of their own. All
// of them fit beside another buffer, which therefore has to stay.
func misalignedWindows(w *world, n int) int {
	gpu := w.attach(11*mib, tracker.NoCache())
	other, buf := w.resident(gpu, 2*mib), w.bytes(2*mib)
	w.start()
	for i := range n {
		lo := i % 8 * (64*kib + 4)
		w.use(gpu, buf.Read(lo+4, lo+4+mib))
	}
	w.use(gpu, other.Read(0, other.Len()))
	w.leastOverLink(mib + 7*(64*kib+4))
	return n
}

// misalignedWindowsStalled takes those windows while no copy can finish. An Async
// acquire that waited for one would run into the deadline.
func misalignedWindowsStalled(w *world, n int) int {
	gpu, buf := w.attach(roomy), w.bytes(mib+32)
	w.stallCopies(gpu)
	w.start()
	for i := range n {
		lo := i%8*4 + 4
		w.launch(gpu, buf.Read(lo, lo+mib))
	}
	w.resume()
	w.use(gpu, buf.Read(4, 4+mib))
	w.leastOverLink(mib + 28)
	return n
}
