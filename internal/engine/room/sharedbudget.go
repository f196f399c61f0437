package room

import (
	"context"
	"os"
)

// A SharedBudget is a budget that memories of several processes are members of, as one
// member sees it. A member's share is the part that it may take from its driver, and
// starts at zero. Methods are called from many goroutines, and none but Pledge may
// wait for another process.
type SharedBudget interface {
	// Begin is called once by Attach. End follows.
	Begin(m Member)
	// Total returns the whole budget. It is called before Begin.
	Total() int64
	// Name is the same in every process that shares the budget, and no other budget's.
	Name() string
	// Take raises the share by n bytes, if it can.
	Take(n int64) bool
	// Lack says that the member evicts its own replicas for lack of n bytes, so that
	// members with more than they need give some back. It waits for nothing.
	Lack(n int64)
	// Want says that a request waits until Take(n) succeeds, and that Member.Wake
	// has to be called when it may. A later call changes n and keeps the request's
	// place among processes. Want(0) ends the wait.
	Want(n int64)
	// Pledge moves n bytes out of the share. They count against the budget until the file
	// and all copies of it, in any process, are closed. After an error they are free.
	Pledge(ctx context.Context, n int64) (*os.File, error)
	// Pledged returns the bytes of all pledges. Unless fresh is set, those that have
	// lately ended may still count. When it rises, Member.Wake is called.
	Pledged(fresh bool) int64
	// End says that the memory is detached, and has freed everything. It is
	// called once, and returns when no call of the Member is under way.
	End()
}

// A Member is the memory behind a SharedBudget.
type Member interface {
	// GiveBack lowers the share by about n bytes, and returns by how many. Those are
	// freed by then. It gives up what is unused, then cached blocks, then idle
	// replicas, which it writes back first. With wait set and nothing to give, it
	// stops hits and waits for a lease to end, as long as ctx lasts.
	//
	// It is called by one goroutine at a time.
	GiveBack(ctx context.Context, n int64, wait bool) int64
	// Wake makes the request that waits for room try again.
	Wake()
}
