package transfer

import (
	"context"
	"errors"
	"sync"

	"github.com/residency/residency/device"
)

// maxQueues bounds the queues of one kind, and so its concurrent copies.
const maxQueues = 8

// queues lends a device's queues out, one borrower at a time and by rank.
type queues struct {
	dev   device.Device
	label string

	mu sync.Mutex
	// Guarded by mu.
	idle  []device.Queue
	count int                // those that exist or are being made
	line  line[device.Queue] // a waiter that is handed nil makes the queue itself
}

func (qs *queues) init(dev device.Device, label string) { qs.dev, qs.label = dev, label }

// get borrows a queue. It fails if cancel is closed while it waits.
func (qs *queues) get(r rank, cancel <-chan struct{}) (q device.Queue, err error) {
	var w *waiter[device.Queue]
	qs.mu.Lock()
	switch n := len(qs.idle); {
	case n > 0:
		q, qs.idle = qs.idle[n-1], qs.idle[:n-1]
	case qs.count < maxQueues:
		qs.count++
	default:
		w = qs.line.join(r)
	}
	qs.mu.Unlock()
	if w != nil {
		var ok bool
		if q, ok = qs.line.wait(w, &qs.mu, cancel, nil); !ok {
			return nil, context.Canceled
		}
	}
	if q == nil {
		if q, err = qs.dev.NewQueue(device.QueueConfig{Label: qs.label}); err != nil {
			qs.put(nil)
		}
	}
	return q, err
}

// put gives back a queue, or with nil the right to make one.
func (qs *queues) put(q device.Queue) {
	qs.mu.Lock()
	switch {
	case !qs.line.empty():
		qs.line.next().handed <- q
	case q == nil:
		qs.count--
	default:
		qs.idle = append(qs.idle, q)
	}
	qs.mu.Unlock()
}

// wanted reports whether a waiter ranks before r, or with ties set, no later than r.
func (qs *queues) wanted(r rank, ties bool) bool {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	return qs.line.ahead(r, ties)
}

func (qs *queues) close() error {
	qs.mu.Lock()
	idle := qs.idle
	qs.idle, qs.count = nil, qs.count-len(idle)
	qs.mu.Unlock()
	var errs []error
	for _, q := range idle {
		errs = append(errs, q.Close())
	}
	return errors.Join(errs...)
}
