package room

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/ledger"
	"github.com/residency/residency/internal/engine/ranking"
)

const blockSize = 4096

// A fake is a replica whose standing never changes.
type fake struct {
	is       Standing
	priority int
	source   int64 // the bytes that the request copies from it
	looked   func()

	name    rune
	slot    Slot
	account *ledger.Account
}

func (f *fake) Entry() *ranking.Entry    { return f.slot.Entry() }
func (f *fake) Slot() *Slot              { return &f.slot }
func (f *fake) Account() *ledger.Account { return f.account }
func (f *fake) About() evict.Entry       { return evict.Entry{Key: evict.Key(f.name), Priority: f.priority} }
func (f *fake) Await() Standing          { return f.is }
func (*fake) Tail() Tail                 { return Tail{} }

func (f *fake) Standing() Standing {
	is := f.is
	if then := f.looked; then != nil {
		f.looked = nil
		then()
	}
	return is
}

// A fakeSet refers to every replica that is Referred.
type fakeSet struct{}

func (fakeSet) Refers(Replica) bool    { return true }
func (fakeSet) Source(r Replica) int64 { return r.(*fake).source }
func (fakeSet) Misses() int            { return 1 }
func (fakeSet) Need(*Room) int64       { return 0 }

// A noStaging is called when a search has failed.
type noStaging func()

func (f noStaging) Reserved() int64          { f(); return 0 }
func (noStaging) Shed(context.Context) error { return nil }

func newRoom(t *testing.T, blocks int) *Room {
	t.Helper()
	dev := sim.New(sim.Config{})
	pool, err := alloc.New(dev, alloc.Config{Budget: int64(blocks) * blockSize, NoCache: true})
	if err != nil {
		t.Fatal(err)
	}
	return New(Config{Info: dev.Info(), Pool: pool, Policy: evict.NewLRU(), Ledger: new(ledger.Ledger), Staging: noStaging(func() {}), Hits: func(Uses) {}})
}

func demandOf(blocks int64) *Demand {
	return &Demand{Demand: alloc.Demand{Block: alloc.Request{Size: blocks * blockSize}}}
}

// fullRoom names the replicas from "a", which is the policy's first choice.
func fullRoom(t *testing.T, replicas []fake) *Room {
	t.Helper()
	r := newRoom(t, len(replicas))
	for i := range replicas {
		replicas[i].name = 'a' + rune(i)
		replicas[i].addTo(t, r, demandOf(1))
	}
	return r
}

// addTo gives f the block that d asks for, which has to be free.
func (f *fake) addTo(t *testing.T, r *Room, d *Demand) {
	t.Helper()
	f.account, d.Block.Owner = r.Ledger.Of(""), f
	d.Then = func(b alloc.Block) error {
		f.is.Block = b
		r.Add(f, b)
		return nil
	}
	if c, err := r.Reserve(t.Context(), d); c != nil || err != nil {
		t.Fatal(c, err)
	}
}

func TestRuleForVictims(t *testing.T) {
	var (
		idle     = fake{}
		higher   = fake{priority: 1}
		source   = fake{source: 1}
		dirty    = fake{is: Standing{Sole: true, Dirty: true}}
		busy     = fake{is: Standing{Busy: true}}
		doubtful = fake{is: Standing{Busy: true, Doubtful: true}}
		leased   = fake{is: Standing{Leased: true}}
		evicting = fake{is: Standing{Evicting: true}}
		held     = fake{is: Standing{Kept: true}}
		own      = fake{is: Standing{Referred: true, Leased: true}}
	)
	for _, c := range []struct {
		name     string
		replicas []fake
		blocks   int64
		reach    Reach
		want     string // the victims, or the kind of shortage
	}{
		{"the policy's order, until there is room", []fake{dirty, idle, idle}, 2, AnyVictim, "ab"},
		{"a lower priority first, whatever it costs", []fake{higher, doubtful}, 1, AnyVictim, "b"},
		{"then the next priority", []fake{higher, leased, idle}, 2, AnyVictim, "ca"},
		{"but not while the lower is about to have room", []fake{higher, evicting}, 1, AnyVictim, "wait"},
		{"the cheapest first", []fake{doubtful, source, busy, idle}, 4, AnyVictim, "dcba"},
		{"one that has proved slow after an idle one", []fake{busy, idle, idle}, 1, AnyVictim, "b"},
		{"none that is in use", []fake{leased, held, own, idle}, 1, AnyVictim, "d"},
		{"none unless they are enough", []fake{idle, leased}, 2, AnyVictim, "wait"},
		{"no wait for what no release frees", []fake{idle, held, own}, 2, AnyVictim, "never"},
		{"a copy takes none that is busy", []fake{busy, dirty}, 2, IdleVictim, "none"},
		{"though it writes one back", []fake{busy, dirty}, 1, IdleVictim, "b"},
		{"staging does not", []fake{dirty, idle}, 1, CleanVictim, "b"},
		{"nor does it go on to a higher priority", []fake{dirty, higher}, 1, CleanVictim, "none"},
		{"only free room", []fake{idle}, 1, NoVictim, "none"},
	} {
		t.Run(c.name, func(t *testing.T) {
			d := demandOf(c.blocks)
			d.Reach, d.Set = c.reach, fakeSet{}
			choice, err := fullRoom(t, c.replicas).Reserve(t.Context(), d)
			got := ""
			switch short, _ := fault.As[*Shortage](err); {
			case choice != nil:
				for _, v := range choice.Victims {
					got += string(v.(*fake).name)
				}
			case short == nil:
				t.Fatal("no victims and no shortage:", err)
			case short.Never:
				got = "never"
			case short.NeedsRelease:
				got = "wait"
			default:
				got = "none"
			}
			if got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

// A teardown refuses a block so, between another demand's search and its verdict.
func TestBlockThatIsTakenAndGivenBackMakesNoShortageFinal(t *testing.T) {
	r, refused, result := newRoom(t, 1), demandOf(1), make(chan error)
	taken, searched := make(chan struct{}), make(chan struct{})
	refused.Then = func(b alloc.Block) error {
		close(taken)
		<-searched
		r.FreeBlock(b)
		return fault.ErrClosed
	}
	r.Staging = noStaging(func() {
		close(searched)
		if err := <-result; !errors.Is(err, fault.ErrClosed) {
			t.Error(err)
		}
	})
	go func() {
		_, err := r.Reserve(t.Context(), refused)
		result <- err
	}()
	<-taken
	if c, err := r.Reserve(t.Context(), demandOf(1)); c != nil || err != nil {
		t.Errorf("got %v and %#v in an empty room", c, err)
	}
}

// A search that has passed a replica does not see what becomes of it.
func TestChangeBehindASearchMakesNoShortageFinal(t *testing.T) {
	changes := map[string]func(*Room, *fake){
		"it grows": func(r *Room, f *fake) {
			f.looked = func() {
				block, ok := r.Extend(f, 0, 2*blockSize)
				if !ok {
					t.Fatal("no room to grow")
				}
				r.Resize(f, func(alloc.Block) alloc.Block { return block })
				f.is.Block = block
			}
		},
		"it is ranked again": func(r *Room, f *fake) {
			block := r.GiveUp(f, false)
			r.Staging = noStaging(sync.OnceFunc(func() { r.Restore(f, block) }))
		},
	}
	for name, change := range changes {
		r := newRoom(t, 4)
		r.Pool, _ = alloc.New(sim.New(sim.Config{}), alloc.Config{Budget: 4 * blockSize})
		f, d := new(fake), demandOf(1)
		d.Block.Headroom = blockSize
		f.addTo(t, r, d)
		change(r, f)
		if c, err := r.Reserve(t.Context(), &Demand{For: ForBudget, Demand: alloc.Demand{Limit: blockSize / 2}}); c == nil || len(c.Victims) != 1 {
			t.Errorf("%s: got %v and %#v, though evicting it makes the room", name, c, err)
		}
	}
}
