package growth

import (
	"math/rand/v2"
	"time"

	"github.com/residency/residency/evict"
	"github.com/residency/residency/tracker"
)

func evictionPatterns() (all []pattern) {
	for _, v := range []struct {
		name   string
		policy func() evict.Policy
	}{{"default", evict.New}, {"lru", evict.NewLRU}} {
		all = append(all,
			pattern{"priorities-two-" + v.name, 200, plain, prioritized{v.policy, 2, false}.loop},
			pattern{"priorities-distinct-" + v.name, 200, plain, prioritized{v.policy, 1 << 30, false}.loop},
			pattern{"priorities-changing-" + v.name, 200, plain, prioritized{v.policy, 1 << 30, true}.loop},
			pattern{"misses-beside-readers-" + v.name, 200, plain, missesBeside(leasing(span.read), v.policy)},
			pattern{"misses-beside-writers-" + v.name, 200, plain, missesBeside(leasing(span.write), v.policy)},
			pattern{"misses-beside-prefetches-" + v.name, 200, plain, missesBeside((*world).prefetchAll, v.policy)},
		)
	}
	return all
}

// prioritized is buffers with random priorities.
type prioritized struct {
	policy   func() evict.Policy
	levels   int
	changing bool // each gets a new priority after each use
}

// loop goes over n buffers with room for three quarters of them.
func (p prioritized) loop(w *world, n int) int {
	const passes = 3
	gpu, spans, random := w.attach(n*3/4*page, tracker.Policy(p.policy())), w.pages(n), rand.New(rand.NewPCG(1, 2))
	for pass := range 1 + passes {
		if pass == 1 {
			w.start()
		}
		for _, s := range spans {
			if w.use(gpu, s.read()); pass == 0 || p.changing {
				w.check(s.buf.SetPriority(random.IntN(p.levels)))
			}
		}
	}
	return passes * n
}

// missesBeside streams through the little room that is left once n pages are occupied.
func missesBeside(occupy func(*world, *tracker.Memory, []span), policy func() evict.Policy) func(*world, int) int {
	return func(w *world, n int) int {
		const spare = 8
		gpu, fresh := w.attach((n+spare)*page, tracker.Policy(policy())), w.pages(n+2*spare)
		occupy(w, gpu, w.pages(n))
		for i, s := range fresh {
			if i == 2*spare { // the first to evict may have waited for a kernel
				w.start()
			}
			w.use(gpu, s.read())
		}
		w.leastOverLink(n * page)
		return n
	}
}

// leasing takes leases that last until the world closes.
func leasing(access func(span) tracker.Access) func(*world, *tracker.Memory, []span) {
	return func(w *world, m *tracker.Memory, spans []span) {
		for _, s := range spans {
			w.leases = append(w.leases, w.acquire(m, access(s)))
		}
	}
}

func (w *world) prefetchAll(m *tracker.Memory, spans []span) {
	for _, s := range spans {
		w.prefetch(m, s.read())
	}
	for m.Stats().Uploaded < int64(len(spans)*page) {
		time.Sleep(time.Millisecond)
		w.check(nil)
	}
}
