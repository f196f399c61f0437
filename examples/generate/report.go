package main

import (
	"fmt"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/backend"
)

// A report is what the tokens after the first have cost. The first includes the prompt,
// building the kernels, and filling the budgets.
type report struct {
	device         device.Info
	library        string
	weights        int64 // the bytes that a token uses
	room, hostRoom int64

	tokens      int64
	first, last reading
}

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
	n := r.tokens - 1
	return (r.last.uploaded - r.first.uploaded) / n, max(0, r.weights-r.room), (r.last.read - r.first.read) / n, max(0, r.weights-r.room-r.hostRoom)
}

func (r report) String() string {
	text := fmt.Sprintf("device     %s (%s), products by %s\nweights    %v, and room for %v on the device\n",
		r.device.Name, r.device.Backend, r.library, backend.Size(r.weights), backend.Size(r.room))
	if r.hostRoom > 0 {
		text += fmt.Sprintf("host       room for %v, and a peak of %v with staging\n", backend.Size(r.hostRoom), backend.Size(r.last.hostPeak))
	}
	if r.tokens < 2 {
		return text
	}
	each := r.last.at.Sub(r.first.at).Seconds() / float64(r.tokens-1)
	uploaded, leastUploaded, read, leastRead := r.perToken()
	return text + fmt.Sprintf("speed      %.3g tokens a second, %.1f ms each\nuploaded   %v a token, where %v is the least\nfrom disk  %v a token, where %v is the least\n",
		1/each, 1e3*each, backend.Size(uploaded), backend.Size(leastUploaded), backend.Size(read), backend.Size(leastRead))
}
