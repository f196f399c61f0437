package coherence

import (
	"github.com/residency/residency/region"
)

// A home on disk can lose bytes after their write has succeeded. Its store finds that out, by a
// checksum or a failed sync. This file makes the validity map agree.

// withdrawDamagedLocked makes the damaged bytes in the pages of r invalid in the home, and lost if
// no other memory has them. It asks the store under st.mu, and does not go by the error of a read
// or a sync, since the bytes may have been written again by now.
func (st *State) withdrawDamagedLocked(r region.Range) {
	inHome := func(c validSet) bool { return c.Has(&st.home) }
	for _, d := range st.store.Damaged(r) {
		bytes, gone := region.Contiguous(d.Range), lost(d.Err, true)
		if !st.valid.Any(bytes, inHome) {
			continue
		}
		st.home.shutLocked() // an open grant says that its bytes are valid
		st.changeLocked(bytes, func(c validSet) validSet { return c.Without(&st.home, gone) })
		st.damage = gone.Loss()
	}
}

// withdrawDamagedLocked follows f. If it failed to read damaged bytes, the next plan must not
// choose the disk for them again.
func (f *move) withdrawDamagedLocked() {
	var unread region.Range
	for i := range f.copies {
		if c := &f.copies[i]; !c.Done && c.src == &f.st.home {
			unread = unread.Hull(c.box.Bounds())
		}
	}
	if !unread.Empty() {
		f.st.withdrawDamagedLocked(unread)
	}
}

// WithdrawDamaged makes all the bytes that the store knows to be damaged invalid there. It returns the
// cause if any have been withdrawn since n was met.
func (st *State) WithdrawDamaged(n *Need) error {
	st.mu.Lock()
	defer st.mu.Unlock()
	st.withdrawDamagedLocked(st.buf.all())
	if st.damage != n.damage {
		return st.damage.Cause
	}
	return nil
}
