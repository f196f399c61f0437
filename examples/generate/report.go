package main

import (
	"fmt"
	"time"

	"github.com/residency/residency/compress"
	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/backend"
)

// A report is what the tokens after the first have cost. The first includes the prompt,
// building the kernels, and filling the budgets.
type report struct {
	device         device.Info
	library        string
	weights        weightBytes // that a token uses
	loading        time.Duration
	room, hostRoom int64 // the host's is for its cache
	scratch        int64 // the part of room that decoding holds
	uncounted      int64 // coded bytes that the host's peak leaves out, as it does with no budget

	tokens      int64
	first, last reading
}

// weightBytes is the size of some weights.
type weightBytes struct {
	plain          int64 // of them all, before any were coded
	inFiles, coded int64 // as they are kept
}

// add counts a tensor, for which m is nil unless it was given to the coder.
func (b *weightBytes) add(plain int64, m *compress.Matrix) {
	if b.plain += plain; m.Coded() {
		b.coded += m.Size()
	} else {
		b.inFiles += plain
	}
}

func (b weightBytes) kept() int64 { return b.inFiles + b.coded }

// A reading is the running totals when a token was known.
type reading struct {
	at                       time.Time
	uploaded, read, hostPeak int64
}

func (r *report) note(now reading) {
	if r.tokens++; r.tokens == 1 {
		r.first = now
	}
	r.last = now
}

// perToken returns the bytes that went to the device and came from the disk, and the least
// that could have: what does not fit has to come again for each token.
func (r report) perToken() (uploaded, leastUploaded, read, leastRead int64) {
	n, room := r.tokens-1, r.room-r.scratch
	return (r.last.uploaded - r.first.uploaded) / n, max(0, r.weights.kept()-room), (r.last.read - r.first.read) / n, max(0, r.weights.inFiles-room-r.hostRoom)
}

func (r report) String() string {
	text := fmt.Sprintf("device     %s (%s), products by %s\nweights    %v, and room for %v on the device\n",
		r.device.Name, r.device.Backend, r.library, backend.Size(r.weights.plain), backend.Size(r.room))
	if w := r.weights; w.coded > 0 {
		text += fmt.Sprintf("compressed to %v in %.2f s, of which %v is left plain; decoding holds %v of the room\n",
			backend.Size(w.kept()), r.loading.Seconds(), backend.Size(w.inFiles), backend.Size(r.scratch))
	}
	if r.hostRoom > 0 {
		text += fmt.Sprintf("host       room for %v, and a peak of %v with staging\n", backend.Size(r.hostRoom), backend.Size(r.last.hostPeak+r.uncounted))
	}
	if r.tokens < 2 {
		return text
	}
	each := r.last.at.Sub(r.first.at).Seconds() / float64(r.tokens-1)
	uploaded, leastUploaded, read, leastRead := r.perToken()
	return text + fmt.Sprintf("speed      %.3g tokens a second, %.1f ms each\nuploaded   %v a token, where %v is the least\nfrom disk  %v a token, where %v is the least\n",
		1/each, 1e3*each, backend.Size(uploaded), backend.Size(leastUploaded), backend.Size(read), backend.Size(leastRead))
}
