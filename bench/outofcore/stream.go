package main

import (
	"fmt"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

// A plain slice that is uploaded in many misses, at full scale.
const (
	streamBytes  = 1 << 30
	streamMisses = 256 // of 4 MiB
)

func streamRows() []row { return []row{{"stream/leases/plain", (*rig).stream}} }

// stream compares the misses with one miss of the whole slice.
func (r *rig) stream() (res result) {
	xs := fill(make([]float32, r.bytes(streamBytes)/4), floats, 0)
	var pieces []piece
	for part := range slices.Chunk(xs, len(xs)/streamMisses) {
		pieces = append(pieces, whole(bytesOf(part)))
	}
	f := floor{up: crossing{r.bytes(streamBytes), r.rawRate(true, [][]byte{bytesOf(xs)}, pieces)}}
	r.withSession(func(s *session) {
		buf := register(s, xs, false)
		var once []float64
		t := s.streamTrial(buf, xs, 1)
		for range r.runs {
			once = append(once, t.again().Seconds())
		}
		slices.Sort(once)
		res = r.measure(s.streamTrial(buf, xs, streamMisses), f)
		took := once[len(once)/2]
		res.note = fmt.Sprintf("%.0f%% of the rate of one miss of it all, which is %.3g GB/s",
			100*took/res.median().took.Seconds(), float64(f.up.least)/took/1e9)
	})
	return res
}

// streamTrial uploads xs in so many Async misses. The device follows each with a mark, in
// place of a kernel.
func (s *session) streamTrial(buf *tracker.Buffer[float32], xs []float32, misses int) trial {
	q, each, step := s.dev.Queue(), len(xs)/misses, len(xs)/streamMisses
	return trial{
		session: s,
		prepare: func() {
			must(s.gpu.Evict(s.ctx, buf))
			s.onHost(buf.ReadWrite(0, len(xs)), func() { // so that what an earlier run left in a block is wrong
				for at := 0; at < len(xs); at += step {
					xs[at]++
					xs[at+step-1]--
				}
			})
		},
		run: func() {
			for lo := 0; lo < len(xs); lo += each {
				l := get(s.gpu.Acquire(s.ctx, buf.Read(lo, lo+each).Async()))
				ev, err := q.Mark(device.Mark{After: l.Events()})
				l.ReleaseAfter(ev)
				must(err)
				s.last = ev
			}
			s.wait()
		},
		check: func() {
			for lo := 0; lo < len(xs); lo += each {
				s.checkEnds(buf, xs, lo, lo+each, step)
			}
		},
	}
}

// checkEnds compares with the device the first and the last element of each step of a range.
func (s *session) checkEnds(buf *tracker.Buffer[float32], xs []float32, lo, hi, step int) {
	l := get(s.gpu.Acquire(s.ctx, buf.Read(lo, hi)))
	defer l.Release()
	got := make([]float32, 1)
	for first := lo; first < hi; first += step {
		for _, at := range []int{first, first + step - 1} {
			there := device.Place{Mem: l.Mem(), Offset: l.Offset() + 4*int64(at-lo)}
			get(s.dev.Queue().Copy(device.Copy{Dst: device.Place{Host: bytesOf(got)}, Src: there, Width: 4, Block: true}))
			expect("the stream", at, got[0], xs[at])
		}
	}
}
