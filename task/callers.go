package task

import (
	"bytes"
	"runtime"
	"sync"
)

// hostCallers knows which task each running Host function belongs to. Such a function gets no
// context that could say so to the tracker's calls, so it goes by the goroutine.
type hostCallers struct {
	mu   sync.Mutex
	seqs map[string]int64 // guarded by mu; by goroutine
}

// enter notes that this goroutine runs the task with a seq, until leave is called.
func (h *hostCallers) enter(seq int64) (leave func()) {
	id := thisGoroutine()
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.seqs == nil {
		h.seqs = map[string]int64{}
	}
	h.seqs[id] = seq
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.seqs, id)
	}
}

// seqOfThisGoroutine returns zero outside a Host function.
func (h *hostCallers) seqOfThisGoroutine() int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.seqs) == 0 {
		return 0
	}
	return h.seqs[thisGoroutine()]
}

// thisGoroutine returns the start of a stack trace, as in "goroutine 7 ".
func thisGoroutine() string {
	var trace [32]byte
	id, _, _ := bytes.Cut(trace[:runtime.Stack(trace[:], false)], []byte("["))
	return string(id)
}
