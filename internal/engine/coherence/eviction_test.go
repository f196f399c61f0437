package coherence

import (
	"errors"
	"testing"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/copier"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/engine/validity"
	"github.com/residency/residency/internal/observe"
	"github.com/residency/residency/region"
)

// nested returns two replicas on one device. The part has the only copy of its bytes, and the whole
// has a place for them.
func nested(t *testing.T) (part, whole *Replica) {
	t.Helper()
	dev, d := sim.New(sim.Config{}), new(Domain)
	pool, err := alloc.New(dev, alloc.Config{})
	if err != nil {
		t.Fatal(err)
	}
	d.Host = &Memory{Domain: d, Endpoint: copier.Endpoint{Kind: copier.Host}}
	m := &Memory{Domain: d, Device: dev, Info: dev.Info(), Endpoint: copier.Endpoint{Kind: copier.Device, Observers: new(observe.Observers)}}
	m.Room = room.New(room.Config{Info: m.Info, Pool: pool, Policy: evict.NewLRU(), Ledger: &m.Ledger, Hits: m.Collect})
	b := &Buffer{Domain: d, Elem: 1, Count: 4096}
	b.SetTraits("", nil, nil)
	st := newState(b)
	st.mu.Lock()
	defer st.mu.Unlock()
	add := func(bytes region.Range) *Replica {
		r := st.newReplicaLocked(m, region.Contiguous(bytes), 0)
		block, err := pool.Alloc(t.Context(), &alloc.Request{Size: bytes.Len(), Owner: r})
		if err != nil {
			t.Fatal(err)
		}
		st.addReplicaLocked(r)
		r.installLocked(block)
		return r
	}
	part, whole = add(region.Range{Lo: 1024, Hi: 2048}), add(b.all())
	st.setLocked(part.shape, validity.Only(part))
	return part, whole
}

// evictUpTo takes the eviction of r, which needs no write-back, to a stage.
func evictUpTo(r *Replica, stage Stage) {
	e := Eviction{Replica: r, Reason: ForRoom}
	if stage >= Saving {
		e.Step(stage >= Emptied)
	}
	if stage == Ended {
		r.memory.Room.Free(r)
		e.End(nil)
	}
}

// Nothing keeps the replica that a merge moves bytes into, so its eviction can come between any two steps.
func TestMergeGivesUpOnADestinationThatIsEvicted(t *testing.T) {
	for _, c := range []struct {
		name                   string
		beforeStep, beforePlan Stage // that the destination's eviction has reached
		want                   error
	}{
		{"it stays", Chosen, Chosen, nil},
		{"saving before the first step", Saving, Chosen, ErrInUse},
		{"emptied before the first step", Emptied, Chosen, ErrInUse},
		{"freed before the first step", Ended, Chosen, ErrInUse},
		{"saving before the plan", Chosen, Saving, ErrInUse},
		{"emptied before the plan", Chosen, Emptied, ErrInUse},
		{"freed before the plan", Chosen, Ended, ErrInUse},
	} {
		t.Run(c.name, func(t *testing.T) {
			part, whole := nested(t)
			e := (&Merge{st: part.st, around: whole}).Eviction(part)
			evictUpTo(whole, c.beforeStep)
			var b Batch
			if _, need := e.Step(true); need != nil {
				evictUpTo(whole, c.beforePlan)
				if _, err := b.Plan(t.Context(), []*Need{need}); err != nil {
					t.Fatal(err)
				}
				copies, _, _ := b.Moves.Copies(nil)
				for _, c := range copies {
					c.Done = true
				}
				b.Moves.Publish()
				e.Step(true)
			}
			stage, keeper := Emptied, whole
			if c.want != nil {
				stage, keeper = Failed, part
			}
			if e.Stage != stage || !errors.Is(e.Err, c.want) || (len(b.Moves) > 0) != (c.want == nil) {
				t.Errorf("reached stage %d after %d moves, with error %v", e.Stage, len(b.Moves), e.Err)
			}
			if keeper.phase != live || keeper.totals.Sole != part.shape.Size() {
				t.Errorf("the replica that should have the bytes is in phase %d, with %+v", keeper.phase, keeper.totals)
			}
		})
	}
}
