package queue

import (
	"slices"
	"testing"

	"github.com/residency/residency/region"
)

func waiters(n int) []*Waiter {
	var tickets Tickets
	all := make([]*Waiter, n)
	for i := range all {
		all[i] = new(Waiter)
		all[i].TakeTicket(&tickets)
	}
	return all
}

func wantWoken(t *testing.T, all []*Waiter, want ...int) {
	t.Helper()
	var got []int
	for i, w := range all {
		if len(w.Woken()) > 0 {
			<-w.Woken()
			got = append(got, i)
		}
	}
	if !slices.Equal(got, want) {
		t.Errorf("woke %v, want %v", got, want)
	}
}

func TestRoomIsInTicketOrder(t *testing.T) {
	var r Room
	w := waiters(4)
	w[3].Alert = true
	for _, i := range []int{1, 3, 2, 0} {
		r.Join(w[i])
	}
	wantWoken(t, w, 1) // it was overtaken
	if r.Ahead(w[0]) != nil || r.Ahead(w[2]) != w[0] || r.Ahead(new(Waiter)) != w[0] {
		t.Error("the oldest is not first")
	}
	r.Leave(w[2])
	r.WakeFirst(w[0])
	wantWoken(t, w)
	r.WakeAlert(w[0])
	r.Leave(w[0])
	wantWoken(t, w, 1, 3)

	var first Waiter
	first.TakeUrgentTicket()
	if r.Join(&first); r.Ahead(w[1]) != &first || !r.IsOldest(w[1]) {
		t.Error("the urgent waiter is misplaced")
	}
	wantWoken(t, w, 1)
	r.Leave(w[1])
	wantWoken(t, w, 3)
}

func TestBytesNamesTheLatestConflict(t *testing.T) {
	span := func(lo, hi int64) region.Shape { return region.Contiguous(region.Range{Lo: lo, Hi: hi}) }
	w, b := waiters(4), new(Bytes)
	entries := []*Entry{{w[2], span(0, 10), true, 0}, {w[0], span(0, 20), true, 0}, {w[1], span(5, 30), false, 0}}
	for _, e := range entries {
		b.Join(e)
	}
	for i, c := range []struct {
		who   *Waiter
		s     region.Shape
		write bool
		want  *Waiter
	}{
		{w[3], span(0, 30), false, w[2]},
		{w[3], span(10, 30), false, w[0]},
		{w[3], span(10, 30), true, w[1]},
		{w[2], span(0, 5), true, w[0]},
		{w[0], span(0, 30), true, nil},
		{new(Waiter), span(20, 30), false, nil},
	} {
		if b.Ahead(c.who, c.s, c.write) != c.want {
			t.Errorf("case %d", i)
		}
	}
	b.Leave(entries[0])
	b.WakeAll()
	wantWoken(t, w, 0, 1)
}
