package task

import "container/heap"

// readyTasks are those that a worker's runners may take. Runtime.mu guards them.
type readyTasks struct {
	free      readyHeap // those whose predecessors have ended
	following readyHeap // those that would be launched behind their predecessors
}

// readiness is a node's place among the ready tasks, while it is ready.
type readiness struct {
	readyIn *readyHeap
	readyAt int // its index there, if that is kept
}

func (r *readyTasks) add(n *node) {
	n.readyIn = &r.free
	if n.predecessors > 0 {
		n.readyIn = &r.following
	}
	n.readyIn.add(n)
}

// first returns the task that should go first, or nil.
func (r *readyTasks) first() *node {
	if a, b := r.free.entries, r.following.entries; len(a) == 0 || len(b) > 0 && b[0].goesBefore(&a[0]) {
		return r.following.first()
	}
	return r.free.first()
}

// A readyHeap has the task of the highest priority first, and among those the oldest.
// Staying close to the order of submission keeps the locality that the program was
// written for, and the hints true.
type readyHeap struct {
	entries []readyEntry
	// indexed keeps node.readyAt, for a heap whose tasks leave in any order. That costs a
	// cache miss at each level, so the others search from the end instead.
	indexed bool
}

type readyEntry struct {
	priority int
	seq      int64
	node     *node
}

func (e *readyEntry) goesBefore(o *readyEntry) bool {
	return e.priority > o.priority || e.priority == o.priority && e.seq < o.seq
}

// index makes h indexed from now on.
func (h *readyHeap) index() {
	h.indexed = true
	for i, e := range h.entries {
		e.node.readyAt = i
	}
}

func (h *readyHeap) first() *node {
	if len(h.entries) == 0 {
		return nil
	}
	return h.entries[0].node
}

// add and remove go through heap.Fix, as heap.Push and heap.Pop would allocate.
func (h *readyHeap) add(n *node) {
	n.readyAt, h.entries = len(h.entries), append(h.entries, readyEntry{n.priority, n.seq, n})
	heap.Fix(h, n.readyAt)
}

func (h *readyHeap) remove(n *node) {
	i, last := 0, len(h.entries)-1
	if h.indexed {
		i = n.readyAt
	} else if h.first() != n {
		for i = last; h.entries[i].node != n; {
			i--
		}
	}
	h.Swap(i, last)
	h.Pop()
	if i < last {
		heap.Fix(h, i)
	}
}

func (h *readyHeap) Len() int           { return len(h.entries) }
func (h *readyHeap) Less(i, j int) bool { return h.entries[i].goesBefore(&h.entries[j]) }
func (h *readyHeap) Push(n any)         { h.add(n.(*node)) }

func (h *readyHeap) Swap(i, j int) {
	h.entries[i], h.entries[j] = h.entries[j], h.entries[i]
	if h.indexed {
		h.entries[i].node.readyAt, h.entries[j].node.readyAt = i, j
	}
}

func (h *readyHeap) Pop() any {
	last := len(h.entries) - 1
	n := h.entries[last].node
	h.entries[last], h.entries = readyEntry{}, h.entries[:last]
	return n
}
