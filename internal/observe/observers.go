package observe

import (
	"slices"
	"sync"
	"sync/atomic"
)

// Observers is who wants Records. Its zero value is nobody.
type Observers struct {
	mu  sync.Mutex
	all atomic.Pointer[[]*func(Record)] // copied on write under mu; nil if empty
}

// Add has f called by Tell until stop is.
func (o *Observers) Add(f func(Record)) (stop func()) {
	o.edit(func(all []*func(Record)) []*func(Record) { return append(all, &f) })
	return func() {
		o.edit(func(all []*func(Record)) []*func(Record) {
			return slices.DeleteFunc(all, func(g *func(Record)) bool { return g == &f })
		})
	}
}

func (o *Observers) edit(change func([]*func(Record)) []*func(Record)) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if all := change(slices.Clone(o.list())); len(all) > 0 {
		o.all.Store(&all)
	} else {
		o.all.Store(nil)
	}
}

func (o *Observers) list() []*func(Record) {
	if all := o.all.Load(); all != nil {
		return *all
	}
	return nil
}

// Any reports whether a Record is worth making.
func (o *Observers) Any() bool { return o.all.Load() != nil }

// Tell gives r to each observer.
func (o *Observers) Tell(r Record) {
	for _, f := range o.list() {
		(*f)(r)
	}
}
