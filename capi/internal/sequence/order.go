package sequence

const (
	// After a wrong prediction, the same successor has to come this often before it is predicted again.
	// Otherwise the experts of a mixture would be fetched because the previous token chose them.
	repeatsToTrust = 8
	// maxLinks bounds what an order that never repeats can take. Past it, learning starts again.
	maxLinks = 1 << 18
	none     = -1
)

// A pair is two weights that were used one after the other. One weight would not tell the forward pass
// from the backward one, nor an embedding from the head that is tied to it.
type pair [2]int

func (p pair) then(i int) pair { return pair{p[1], i} }

// A link is what last followed a pair.
type link struct {
	next  int
	doubt int // how often it has yet to repeat
}

// A prediction is a use that has been prefetched for.
type prediction struct {
	weight  int
	missing bool // whether any of it was absent when it was predicted
}

// An order predicts uses from earlier ones. For a pair that is new it goes by the list of weights, but only as
// far ahead as the latest uses have followed that list.
type order struct {
	links    map[pair]link
	listed   map[int]int // the weight after each in the list
	streak   int         // how many of the latest uses followed the list
	latest   pair
	expected []prediction // soonest first
	horizon  pair         // the last of those, or else latest
}

func newOrder(list []int) *order {
	o := &order{links: map[pair]link{}, listed: map[int]int{}, latest: pair{none, none}}
	previous := none
	for _, i := range list {
		o.listed[previous], previous = i, i
	}
	return o
}

// observe records a use.
func (o *order) observe(i int) {
	if i == o.latest[1] {
		return
	}
	switch l, known := o.links[o.latest]; {
	case !known:
		if len(o.links) == maxLinks {
			clear(o.links)
		}
		o.links[o.latest] = link{next: i}
	case l.next != i:
		o.links[o.latest] = link{i, repeatsToTrust}
	case l.doubt > 0:
		o.links[o.latest] = link{i, l.doubt - 1}
	}
	if next, ok := o.listed[o.latest[1]]; ok && next == i {
		o.streak++
	} else {
		o.streak = 0
	}
	o.latest = o.latest.then(i)
	if len(o.expected) > 0 && o.expected[0].weight == i {
		o.expected = append(o.expected[:0], o.expected[1:]...)
	} else {
		o.forget()
	}
}

// forget drops the predictions, so that next starts again from the latest use.
func (o *order) forget() { o.expected, o.horizon = o.expected[:0], o.latest }

// next predicts the use after those that are expected.
func (o *order) next() (i int, known bool) {
	if l, ok := o.links[o.horizon]; ok {
		return l.next, l.doubt == 0
	}
	i, known = o.listed[o.horizon[1]]
	return i, known && len(o.expected) < o.streak
}

// expect takes up the prediction of next.
func (o *order) expect(p prediction) {
	o.expected, o.horizon = append(o.expected, p), o.horizon.then(p.weight)
}
