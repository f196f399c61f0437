package main

import (
	"fmt"
	"strings"
	"testing"
)

// A bug is an edit of the tracker, which its scenario has to find. All of them go
// into one build: in the planted text, BUG is true only for the one being tried.
type bug struct{ name, scenario, old, planted string }

var bugs = []bug{
	{
		"a hit adds without looking again", "slow-writer",
		"g.word.CompareAndSwap(w, w+uint64(r.Mode)+oneCount)",
		"(BUG && g.word.Add(uint64(r.Mode)+oneCount) != 0 || !BUG && g.word.CompareAndSwap(w, w+uint64(r.Mode)+oneCount))",
	},
	{
		"the slow path looks at leases before it shuts", "slow-writer",
		"func (g *Gate) Shut(m Mode) (blocked bool) {",
		"func (g *Gate) Shut(m Mode) (blocked bool) { if BUG { early := g.Blocks(m, 0); defer func() { blocked = early }() }",
	},
	{
		"a reader elsewhere leaves write hits open", "slow-reader",
		"open := writeOpen",
		"open := writeOpen; if BUG && m == Read { open = 0 }",
	},
	{
		"linked grants look before they enter", "links",
		"entered, linked := g.gate.Enter(",
		"if BUG { if g.linkedLeased(mode, own) { return false }; ok, _ := g.gate.Enter(mode, 0); if ok { g.countAcquire(); l.g, l.mode = g, mode }; return ok }; entered, linked := g.gate.Enter(",
	},
	{
		"a hit misses a lease that shut it and ended", "abort",
		"|| !g.gate.OpenFor(mode))",
		"|| !BUG && !g.gate.OpenFor(mode))",
	},
	{
		"a hit that backs out tells nobody", "links",
		"g.leave(mode)\n\t\treturn false",
		"if BUG { g.gate.Leave(mode) } else { g.leave(mode) }\nreturn false",
	},
	{
		"a set that backs out tells nobody", "set",
		"l.g.leave(l.mode)",
		"if BUG { l.g.gate.Leave(l.mode) } else { l.g.leave(l.mode) }",
	},
	{
		"an eviction trusts a look at open grants", "room",
		"if r.shutLocked() {",
		"if !BUG && r.shutLocked() {",
	},
	{
		"a request for room does not look again after it shuts", "room",
		"v.Standing = c.Item.Await()",
		"if now := c.Item.Await(); !BUG { v.Standing = now }",
	},
	{
		"a release looks for waiters before it leaves", "waiter",
		"return g.word.Add(-uint64(m))&watched != 0",
		"if BUG { return g.word.Load()&watched|g.word.Add(-uint64(m))&0 != 0 }; return g.word.Add(-uint64(m))&watched != 0",
	},
	{
		"a waiter that gives up wakes nobody", "cancel",
		"st.changes.Fire(&q.Asker.Waiter)",
		"if !BUG { st.changes.Fire(&q.Asker.Waiter) }",
	},
	{
		"a pending write lets go before it shuts", "event",
		"if !finished || u.writes() && u.ending != Commit {",
		"if BUG { u.g.gate.Leave(u.mode.mode()); if !finished { st.excludeLocked(u.g.shape, u.lockMode()); st.addPendingLocked(u); return st.choresLocked() }; u.g.gate.Add(u.mode.mode()) }; if !finished || u.writes() && u.ending != Commit {",
	},
	{
		"a push on the counted stack overwrites another", "collect",
		"pushed = m.counted.CompareAndSwap(g.nextCounted, g)",
		"if BUG { m.counted.Store(g); break }; pushed = m.counted.CompareAndSwap(g.nextCounted, g)",
	},
	{
		"the collector reads the count before it clears it", "collect",
		"return int(g.word.And(^(countMask | counted)) >> countShift)",
		"if BUG { return int((g.word.Load() | g.word.And(^(countMask|counted))&0) >> countShift) }; return int(g.word.And(^(countMask | counted)) >> countShift)",
	},
	{
		"a hit searches the table under the lock", "bystander",
		"return st.table.Load().find(k, a.src.view)",
		"if BUG { st.mu.Lock(); defer st.mu.Unlock() }; return st.table.Load().find(k, a.src.view)",
	},
	{
		"later writers do not wait for a promise's write-back", "promise",
		"st.addPendingLocked(p.read)",
		"if BUG { p.read.settled = true } else { st.addPendingLocked(p.read) }",
	},
	{
		"a broken promise forgets that its heir has passed the block on", "broken",
		"if heir.phase != live {",
		"if !BUG && heir.phase != live {",
	},
}

func TestPlantedBugsAreFound(t *testing.T) {
	planted := map[string]bool{}
	binary := build(t, func(source string) string {
		for _, b := range bugs {
			if !planted[b.name] && strings.Count(source, b.old) == 1 {
				planted[b.name] = true
				source = strings.Replace(source, b.old, strings.ReplaceAll(b.planted, "BUG", fmt.Sprintf("sched.Planted(%q)", b.name)), 1)
			}
		}
		return source
	})
	for _, b := range bugs {
		t.Run(b.name, func(t *testing.T) {
			if !planted[b.name] {
				t.Fatalf("no file of the tracker has %q exactly once; plant the bug again", b.old)
			}
			t.Parallel()
			if report, passed := explore(t, binary, b.scenario, 1, ""); !passed {
				t.Fatal("fails with the bug off:", report)
			}
			report, passed := explore(t, binary, b.scenario, 2, b.name)
			if t.Log(report); passed || strings.Contains(report, "not deterministic") {
				t.Error("not found")
			}
		})
	}
}
