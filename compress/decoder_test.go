package compress

import (
	"fmt"
	"testing"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/tracker"
)

func TestAnyRunOfRowsComesBack(t *testing.T) {
	// These have every pattern twice: thinly, and so densely that a page has more exceptions than work items.
	xs := weights(5*maxPiece/2, 1)
	for i := range 1 << 16 {
		xs[9*i], xs[len(xs)-1-i] = uint16(i), uint16(i*129)
	}
	for name, open := range backends {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, open(t, 1), 64<<20)
			for _, cols := range []int{1, 7, 576, 4096, 4099, maxPiece + 3} {
				rows := len(xs) / cols
				s := w.coded(xs[len(xs)-rows*cols:], cols)
				for _, r := range [][2]int{{0, rows}, {0, 1}, {rows - 1, rows}, {1, 1}, {1, 2}, {rows / 3, rows/2 + 1}} {
					t.Logf("rows %v of %d × %d", r, rows, cols)
					w.fetch(w.gpus[0], s, r[0], r[1])
				}
				w.fetch(w.tracker.Host(), s, 1, rows)
			}
		})
	}
}

func TestARunIsOneUploadOfItsCodedBytes(t *testing.T) {
	w := newWorld(t, sims(t, 1), 64<<20)
	s, dev := w.coded(weights(512*4096, 1), 4096), w.gpus[0].Device().(*sim.Device)
	scratch := testdev.Must(tracker.Allocate[byte](w.tracker, 1<<20, tracker.Purgeable()))(t)
	for range 2 {
		for lo := 0; lo < 512; lo += 128 {
			_, events, err := w.decoder.Decode(t.Context(), w.gpus[0], nil, s.Rows(lo, lo+128), scratch)
			testdev.OK(t, err)
			testdev.OK(t, events[0].Wait(t.Context()))
		}
	}
	if c := dev.Counters(); c.Copies != 4 || c.Launches != 8 || c.Uploaded != s.Size() || c.Local+c.Downloaded > 0 {
		t.Errorf("four tiles of a matrix of %d B, used twice: %+v", s.Size(), c)
	}
}

func BenchmarkDecode(b *testing.B) {
	for name, open := range backends {
		for _, cols := range []int{4096, 4099} {
			b.Run(fmt.Sprintf("%s/cols=%d", name, cols), func(b *testing.B) {
				const rows, launches = 8192, 16 // more than a GPU's cache holds, and enough to hide the wait
				w := newWorld(b, open(b, 1), 512<<20)
				s, gpu := w.coded(weights(rows*cols, 1), cols), w.gpus[0]
				scratch := testdev.Must(tracker.Allocate[byte](w.tracker, rows*cols*elementBytes, tracker.Purgeable()))(b)
				decode := func(times int) {
					for i := range times {
						_, events, err := w.decoder.Decode(b.Context(), gpu, nil, s.Rows(1, rows), scratch)
						if testdev.OK(b, err); i == times-1 {
							testdev.OK(b, events[0].Wait(b.Context()))
						}
					}
				}
				decode(1)
				b.SetBytes(int64(launches * len(s.want(1, rows))))
				for b.Loop() {
					decode(launches)
				}
			})
		}
	}
}
