package task

import (
	"time"

	"github.com/residency/residency/internal/hook"
)

// tellObservers tells the observers of f's kernels, which have just ended. They share its
// time evenly: waking for each of a batch would slow what is being measured.
func (f *flight) tellObservers(t flightTimes) {
	w := f.queue.worker
	record := hook.Record{Kind: hook.Kernel, Memory: hook.Identify(w.memory), Bytes: f.bytes, Start: w.rt.timeOf(t.began)}
	record.Duration = (t.ended - t.began) / time.Duration(len(f.events))
	for i, n := range f.nodes[:len(f.events)] {
		if n.kind == copyKind || f.skipped(i) {
			continue
		}
		if f.sharesLeases() { // the flight's leases are those of the whole batch
			record.Bytes = n.bytes()
		}
		record.Name = n.builtOn(w).kernel.Info().Name
		if f.results != nil {
			record.Err = f.results[i]
		}
		w.rt.observers.Tell(record)
		record.Start = record.Start.Add(record.Duration)
	}
}

type port = hook.Port[*hook.Observers]
