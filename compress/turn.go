package compress

import (
	"context"

	"github.com/residency/residency/tracker"
)

// A turn is a lock whose holder may wait for the tracker, so a context can end the wait for it.
type turn chan struct{}

func newTurn() turn { return make(turn, 1) }

func (t turn) take(ctx context.Context) error {
	if ctx == nil {
		return errorf(tracker.ErrInvalid, "nil context")
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case t <- struct{}{}:
		return nil
	case <-ctx.Done():
		return &tracker.WaitError{For: "another call of the same Coder or Decoder", Err: ctx.Err()}
	}
}

func (t turn) end() { <-t }
