package fuzz

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/anishathalye/porcupine"

	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/tracker"
)

const historyBytes = 48

// A call is one lease from its acquire to its release, or else a teardown.
type call struct {
	mode
	lo, hi   int
	value    byte
	teardown bool
}

type reply struct {
	closed bool
	saw    [historyBytes]byte // the bytes read, or the slice after a teardown
}

type contents struct {
	bytes  [historyBytes]byte
	closed bool
}

// sequential is a buffer as it would behave if calls took turns.
var sequential = porcupine.Model{
	Init: func() any { return contents{} },
	Step: func(state, input, output any) (bool, any) {
		s, in, out := state.(contents), input.(call), output.(reply)
		switch {
		case in.teardown:
			// One that is told ErrClosed may still have begun the closing, before its rival.
			s.closed = true
			return out.closed || out.saw == s.bytes, s
		case out.closed:
			return s.closed, s
		}
		ok := !s.closed && (!in.reads() || string(out.saw[in.lo:in.hi]) == string(s.bytes[in.lo:in.hi]))
		for i := in.lo; i < in.hi && in.writes(); i++ {
			s.bytes[i] = in.value
		}
		return ok, s
	},
}

type history struct {
	t    *testing.T
	ctx  context.Context
	mems []*memory
	b    *buffer

	clock atomic.Int64
	mu    sync.Mutex
	ops   []porcupine.Operation
}

func (h *history) record(in call, do func(*reply) error) {
	var out reply
	begin := h.clock.Add(1)
	err := do(&out)
	end := h.clock.Add(1)
	if out.closed = errors.Is(err, tracker.ErrClosed); err != nil && !out.closed {
		h.t.Errorf("%+v: %v", in, err)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.ops = append(h.ops, porcupine.Operation{Input: in, Call: begin, Output: out, Return: end})
}

func (h *history) lease(c chooser, value byte) {
	in, m := call{mode: mode(c(3)), lo: 16 * c(3), value: value}, pick(c, h.mems...)
	in.hi = min(historyBytes, in.lo+pick(c, 16, 24, 48))
	a := plain(m, h.b, in.mode, in.lo, in.hi)
	h.record(in, func(out *reply) error {
		l, err := m.Acquire(h.ctx, a.a)
		if err != nil {
			return err
		}
		defer l.Release()
		t := touch{offsets: offsets(l, a), data: out.saw[in.lo:in.hi]}
		if in.reads() {
			ev, err := m.start(h.b.Buffer, l, t)
			if ev != nil {
				err = ev.Wait(h.ctx)
			}
			if err != nil || !in.writes() {
				return err
			}
		}
		t.data, t.write = make([]byte, len(t.data)), true
		for i := range t.data {
			t.data[i] = value
		}
		ev, err := m.start(h.b.Buffer, l, t)
		l.ReleaseAfter(ev)
		return err
	})
}

func (h *history) tearDown(f func(context.Context) error) {
	h.record(call{teardown: true, hi: historyBytes}, func(out *reply) error {
		err := f(h.ctx)
		if err == nil {
			copy(out.saw[:], h.b.xs)
		}
		return err
	})
}

func (h *history) client(c chooser, id, endAt int, end func(context.Context) error) {
	for i := range 12 {
		switch {
		case i == endAt:
			h.tearDown(end)
		case c.oneIn(4):
			if err := pick(c, h.mems[1:]...).Evict(h.ctx, h.b.Buffer); err != nil && !errors.Is(err, tracker.ErrClosed) {
				h.t.Errorf("Evict: %v", err)
			}
		default:
			h.lease(c, byte(1+id*12+i))
		}
	}
}

func TestImpossibleHistoriesAreRefused(t *testing.T) {
	written := reply{saw: [historyBytes]byte{7}}
	look, put, end := call{mode: read, hi: 1}, call{mode: write, hi: 1, value: 7}, call{teardown: true}
	for name, c := range map[string]struct {
		first, second call
		right, wrong  reply // to the second
	}{
		"a stale read":          {put, look, written, reply{}},
		"a lost write-back":     {put, end, written, reply{}},
		"a refusal too early":   {put, look, written, reply{closed: true}},
		"a lease after the end": {end, look, reply{closed: true}, reply{}},
	} {
		accepts := func(out reply) bool {
			return porcupine.CheckOperations(sequential, []porcupine.Operation{
				{Input: c.first, Call: 1, Output: reply{}, Return: 2},
				{Input: c.second, Call: 3, Output: out, Return: 4},
			})
		}
		if !accepts(c.right) || accepts(c.wrong) {
			t.Errorf("%s is not told from the right reply", name)
		}
	}
}

func TestHistoriesAreLinearizable(t *testing.T) {
	eachSeed(t, 300, func(t *testing.T, seed uint64) {
		c := seeded(seed)
		cfg := chooseConfig(c)
		cfg.Devices, cfg.Sim.Align, cfg.Budget = 2, 16, pick[int64](c, 48, 96, ample)
		cfg.Sim.Capacity = 0
		ctx, stop := context.WithTimeout(t.Context(), patience)
		defer stop()
		tr := cfg.tracker()
		h := &history{t: t, ctx: ctx, mems: []*memory{{Memory: tr.Host()}}, b: &buffer{xs: make([]byte, historyBytes)}}
		h.b.Buffer = testdev.Must(tracker.Register(tr, h.b.xs))(t)
		for i, dev := range cfg.sims() {
			m := testdev.Must(tr.Attach(dev, cfg.options()...))(t)
			h.mems = append(h.mems, &memory{Memory: m, user: testdev.Must(newUser(dev))(t), index: i + 1})
		}
		var wg sync.WaitGroup
		for id := range 5 {
			endAt, end := 4+c(24), pick(c, h.b.Unregister, tr.Close)
			wg.Go(func() { h.client(seeded(seed<<8|uint64(id)), id, endAt, end) })
		}
		wg.Wait()
		h.tearDown(tr.Close)
		for _, m := range h.mems[1:] {
			testdev.OK(t, leftOn(m.sim))
		}
		if !porcupine.CheckOperations(sequential, h.ops) {
			var text string
			for _, op := range h.ops {
				in, out := op.Input.(call), op.Output.(reply)
				text += fmt.Sprintf("\n%d-%d %v(%d,%d)=%d teardown %t: closed %t, saw %x",
					op.Call, op.Return, in.mode, in.lo, in.hi, in.value, in.teardown, out.closed, out.saw[in.lo:in.hi])
			}
			t.Errorf("no order explains this history:%s", text)
		}
	})
}
