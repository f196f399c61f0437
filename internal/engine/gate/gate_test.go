package gate

import "testing"

func TestWhoMayEnter(t *testing.T) {
	for _, c := range []struct {
		open, held, own, mode Mode
		want                  bool
	}{
		{0, 0, 0, Read, false},
		{Read, Read, 0, Read, true},
		{Read, 0, 0, Write, false},
		{Write, 0, 0, Write, true},
		{Write, Read, 0, Write, false},
		{Write, Write, 0, Read, false},
		{Write, Write + Read, Write + Read, Write, true},
		{Write, Write + Read, Write, Write, false},
		{Read, Mode(readerLimit), 0, Read, false},
	} {
		var slow, fast Gate
		for _, g := range []*Gate{&slow, &fast} {
			if g.Add(c.held); c.open != 0 {
				g.Open(c.open, false)
			}
			g.Count()
		}
		rule := c.mode.Rule()
		if entered, _ := slow.Enter(c.mode, c.own); entered != c.want || fast.Hit(&rule) != (c.want && c.own == 0) {
			t.Errorf("%+v: entered %v", c, entered)
		}
	}
}

func TestShutSeesLeasesAndHearsThemLeave(t *testing.T) {
	var g Gate
	g.Open(Write, false)
	if g.Add(Read); g.Shut(Read) || !g.OpenFor(Read) || g.OpenFor(Write) || g.Strongest() != Read {
		t.Error("a reader elsewhere must stop writes alone")
	}
	if !g.Shut(Write) || g.OpenFor(Read) || !g.Leave(Read) || g.Strongest() != 0 {
		t.Error("a writer elsewhere must stop all, and hear of the release")
	}
	for _, watch := range []bool{true, false} {
		g.Open(Read, watch)
		if g.Add(Read); g.Leave(Read) != watch {
			t.Errorf("Leave does not report %v", watch)
		}
	}
}

func TestLinkedOrUncountedGateTakesNoHit(t *testing.T) {
	var g Gate
	rule := Read.Rule()
	if g.Open(Read, false); g.Hit(&rule) {
		t.Error("a hit that nobody would collect")
	}
	g.Count()
	g.SetLinked(true)
	if _, isLinked := g.Enter(Read, 0); g.Hit(&rule) || !isLinked {
		t.Error("a hit that ignores links")
	}
}

func TestCountsSurviveOverflow(t *testing.T) {
	var g Gate
	const n = 1 << 20
	var total, firsts int64
	for range n {
		first, overflow := g.Count()
		if total += overflow; first {
			firsts++
		}
	}
	if total += int64(g.Collect()); total != n || firsts != 1 || g.Counted() || g.Blocks(Write, 0) {
		t.Errorf("counted %d, with %d firsts", total, firsts)
	}
}
