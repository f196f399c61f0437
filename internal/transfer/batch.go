package transfer

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/residency/residency/device"
)

// A batch is commands on one queue that are waited for together.
type batch struct {
	events []device.Event
	err    error // the first failure
}

// add takes the result of a submission.
func (b *batch) add(ev device.Event, err error) {
	const maxOutstanding = 1024
	b.err = cmp.Or(b.err, err)
	if ev == nil || err != nil {
		return
	}
	if b.events = append(b.events, ev); len(b.events) == maxOutstanding {
		b.err = b.wait()
	}
}

// flush sends the commands to the device, where a driver holds them back until asked.
func (b *batch) flush() {
	if n := len(b.events); n > 0 {
		_, _ = b.events[n-1].Poll() // wait gets the result
	}
}

// waitForHalf waits for the older half of the commands, and returns how long that took.
func (b *batch) waitForHalf() time.Duration {
	b.flush()
	began, n := time.Now(), len(b.events)/2
	older := batch{b.events[:n], b.err}
	b.err = older.wait()
	b.events = slices.Delete(b.events, 0, n)
	return time.Since(began)
}

// wait waits for every command, also after a failure: until it has ended, each
// still uses its memory. Newest first, only one wait is a real one.
func (b *batch) wait() error {
	for _, ev := range slices.Backward(b.events) {
		b.err = cmp.Or(b.err, ev.Wait(context.Background()))
	}
	b.events = b.events[:0]
	return b.err
}
