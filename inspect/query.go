package inspect

import (
	"math"
	"net/url"
	"strconv"

	"github.com/residency/residency/internal/observe"
)

// A query is what a request asks for. A zero field is a parameter left out.
type query struct {
	Format, Text, State        string
	ID, Offset, Limit, Refresh int64
}

const (
	defaultPage = 50
	maxPage     = 1000
)

// states has the kinds of span that each value of the state parameter looks for.
var states = map[string][]observe.SpanKind{
	"resident": {observe.Allocated},
	"dirty":    {observe.Dirty},
	"leased":   {observe.ReadLeased, observe.WriteLeased},
	"lost":     {observe.Lost},
}

func (q *query) texts() map[string]*string {
	return map[string]*string{"format": &q.Format, "q": &q.Text, "state": &q.State}
}

func (q *query) numbers() map[string]*int64 {
	return map[string]*int64{"id": &q.ID, "offset": &q.Offset, "limit": &q.Limit, "refresh": &q.Refresh}
}

func parseQuery(v url.Values) (q query, err error) {
	for name, s := range q.texts() {
		*s = v.Get(name)
	}
	for name, n := range q.numbers() {
		if s := v.Get(name); s != "" {
			if *n, err = strconv.ParseInt(s, 10, 64); err != nil || *n < 0 {
				return q, invalid("%s must be a number from 0 to %d", name, int64(math.MaxInt64))
			}
		}
	}
	switch {
	case q.Format != "" && q.Format != "html" && q.Format != "json" && q.Format != "trace":
		return q, invalid("format must be html, json or trace")
	case q.State != "" && states[q.State] == nil:
		return q, invalid("state must be resident, dirty, leased or lost")
	case q.Limit > maxPage:
		return q, invalid("limit must be at most %d", maxPage)
	}
	return q, nil
}

func (q query) pageSize() int64 {
	if q.Limit == 0 {
		return defaultPage
	}
	return q.Limit
}

// link returns q as a URL with no path, which is right under any prefix.
func (q query) link() string {
	v := url.Values{}
	for name, s := range q.texts() {
		if *s != "" {
			v.Set(name, *s)
		}
	}
	for name, n := range q.numbers() {
		if *n != 0 {
			v.Set(name, strconv.FormatInt(*n, 10))
		}
	}
	return "?" + v.Encode()
}
