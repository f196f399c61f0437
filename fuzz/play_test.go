package fuzz

import "slices"

// longOperations play patterns against the model. Repeats are weights.
var longOperations = []func(*world){
	playing(growing), playing(sliding), playing(tiles), playing(halo), playing(enclosed), playing(lookups),
	playing(scattered), playing(scattered), (*world).longPipeline, (*world).longPipeline,
}

// choosePatternConfig has budgets that hold a pattern, but seldom two.
func choosePatternConfig(c chooser) config {
	cfg := chooseConfig(c)
	if cfg.Patterns = true; cfg.Budget != ample {
		cfg.Budget *= 4
		cfg.Sim.MaxAlloc *= 8
	}
	return cfg
}

// scene mostly clears away the open leases and lost bytes that would refuse a pattern.
func (w *world) scene() scene {
	s := scene{c: seeded(uint64(w.choose(1 << 16))), host: w.mems[0], m: w.device()}
	s.far = w.mems[1+s.m.index%(len(w.mems)-1)]
	first := w.choose(len(w.bufs))
	s.bufs = slices.Concat(w.bufs[first:], w.bufs[:first])
	if !w.choose.oneIn(6) {
		w.quiesce()
		for _, b := range s.bufs {
			if b.worst(b.all()) == sound {
				continue
			}
			if all := w.acquire([]*access{plain(s.host, b, write, 0, b.Len())}); all != nil {
				w.finish(all, release)
			}
		}
	}
	s.room = w.room(s.m)
	return s
}

func playing(p pattern) func(*world) {
	return func(w *world) {
		if w.choose.oneIn(2) {
			w.register()
		}
		s := w.scene()
		for _, as := range p(s) {
			how := pick(s.c, release, releaseAfter)
			if s.c.oneIn(16) {
				how = w.ending()
			}
			if granted := w.acquire(as); granted != nil {
				w.finish(granted, how)
			}
			if s.c.oneIn(8) { // so that what a pattern has built is evicted, held and lost midway
				pick(s.c, (*world).use, (*world).use, (*world).keep, (*world).letGo, (*world).stall, (*world).hold, (*world).evict)(w)
				w.check()
			}
		}
	}
}
