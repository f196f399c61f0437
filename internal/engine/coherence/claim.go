package coherence

import (
	"fmt"

	"github.com/residency/residency/internal/engine/validity"
	"github.com/residency/residency/region"
)

// A guarded buffer's home is shared with other processes. Each lease takes a claim
// from the guard as it is granted, and gives it up once what it wrote is in the home. So
// bytes that no claim covers are valid in the home, or lost. It also follows that no lease
// of this process, pending or not, is on bytes that the guard reports as changed.

// Claim returns the claim that p takes.
func (p *Part) Claim() Claim { return Claim{Bytes: p.Shape, Write: p.writes()} }

// claimLocked takes the claims of q, all or none, once nothing in this process is in its
// way. Then it records what other processes have done to those bytes.
func (q *Request) claimLocked() error {
	for i, p := range q.Parts {
		guard := p.State.buf.Guard
		if guard == nil {
			continue
		}
		ok, err := guard.TryLock(p.Claim())
		if ok && err == nil {
			continue
		}
		unclaim(q.Parts[:i])
		if err != nil {
			return fmt.Errorf("tracker: locking %s: %w", p, err)
		}
		return q.conflictLocked(p, nil, true)
	}
	for _, p := range q.Parts {
		if guard := p.State.buf.Guard; guard != nil {
			guard.Changes(p.Shape, p.State.changedElsewhereLocked)
			if err := p.lostLocked(); err != nil {
				unclaim(q.Parts)
				return err
			}
		}
	}
	return nil
}

func unclaim(parts []*Part) {
	for _, p := range parts {
		if guard := p.State.buf.Guard; guard != nil {
			guard.Unlock(p.Claim())
		}
	}
}

// changedElsewhereLocked records that another process wrote r, or lost it if cause is set.
func (st *State) changedElsewhereLocked(r region.Range, cause error) {
	s, now := region.Contiguous(r), validity.Only(&st.home)
	if cause != nil {
		now = lost(cause, false)
	}
	st.setLocked(s, now)
	for f := range st.moves.Overlapping(s) { // a move can outlive its cancelled request, and so its claim
		f.outdated = f.outdated || f.concerns(s)
	}
}

// KeepGuard keeps teardowns from ending the guard of t's buffer, until release is called.
func (t *Target) KeepGuard() (release func(), err error) {
	st := t.State
	st.mu.Lock()
	defer st.mu.Unlock()
	if err := st.usable(t.mem); err != nil {
		return nil, err
	}
	st.home.refs++
	return func() {
		st.mu.Lock()
		defer st.mu.Unlock()
		st.home.unrefLocked()
	}, nil
}
