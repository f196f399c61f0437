package coherence

import "github.com/residency/residency/region"

// This file has what a scheduler needs to bound how far it runs ahead.
//
// Bytes of a buffer from Allocate are live if they are neither zeros nor lost, so that something has
// to keep them. Domain.Live counts those of all such buffers that are not purgeable, each in whole pages.

// InPages rounds a number of bytes up to whole pages of the host.
func (b *Buffer) InPages(n int64) int64 {
	page := b.Domain.Host.Info.Granularity
	return (n + page - 1) &^ (page - 1)
}

// LiveIn returns how many bytes of s are live, in a buffer from Allocate.
func (b *Buffer) LiveIn(s region.Shape) int64 {
	st := b.Used()
	if st == nil {
		return 0
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	return st.valid.Count(s, func(c validSet) bool { return c.Loss() == nil && !c.Zero() })
}

// liveLocked returns the buffer's part in Domain.Live.
func (st *State) liveLocked() int64 {
	if b := st.buf; b.Owned && !b.Purgeable {
		return b.InPages(b.Size() - st.valid.LostBytes() - st.valid.ZeroBytes())
	}
	return 0
}

// endLiveLocked gives up the live bytes of a buffer that is ending.
func (st *State) endLiveLocked() {
	if st.liveLocked() > 0 {
		st.changeLocked(st.home.shape, func(c validSet) validSet {
			if c.Loss() != nil { // a racing teardown may have yet to report it
				return c
			}
			return discarded
		})
	}
}

// Doom makes evictions spare s, which is about to be replaced or given up, until release is called.
func (st *State) Doom(s region.Shape) (release func()) {
	st.mu.Lock()
	defer st.mu.Unlock()
	mark := &retention{s, st.nextSerialLocked()}
	st.rareLocked().doomed.Add(mark)
	return func() {
		st.mu.Lock()
		defer st.mu.Unlock()
		st.doomed.Remove(mark)
	}
}
