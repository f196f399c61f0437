package ledger

import (
	"maps"
	"strconv"
	"testing"
)

func TestHitsAndPeakNeverFall(t *testing.T) {
	var a Account
	a.Add(Acquires, 5)
	a.Add(Undone, 1)
	before := a.Hits()
	a.Add(Misses, 1)
	a.Grow(10)
	a.Grow(-4)
	a.AddTimed(Peer, 2, 3)
	if now, peak := a.Bytes(); before != 4 || a.Hits() != 4 || now != 6 || peak != 10 || a.Get(Peer) != 2 || a.Get(PeerTime) != 3 {
		t.Errorf("hits %d then %d, bytes %d, peak %d", before, a.Hits(), now, peak)
	}
}

func TestLabelsPastTheLimitShareAnAccount(t *testing.T) {
	var l Ledger
	for i := range maxLabels + 10 {
		l.Of(strconv.Itoa(i)).Add(Misses, 1)
	}
	if all := maps.Collect(l.All); len(all) != maxLabels+1 || all[""].Get(Misses) != 10 || all["7"] != l.Of("7") {
		t.Errorf("%d accounts, and %d misses with no label", len(all), all[""].Get(Misses))
	}
}
