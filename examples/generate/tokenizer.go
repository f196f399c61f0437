package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"
)

// This file reads the byte-pair tokenizers of the Llama family. The Go modules for
// tokenizer.json, sugarme/tokenizer 0.3.0 and gomlx/go-huggingface 0.4.41, give other tokens
// than the model was trained on: the first for runs of spaces and for chat markers, the second
// for SmolLM2's every space.

// A codec turns text into tokens, and back.
type codec interface {
	encode(text string) ([]int, error)
	decode(token int) []byte
}

// numbers is the codec of random weights: bytes go in, and the tokens' numbers come out.
type numbers struct{}

func (numbers) encode(text string) (all []int, _ error) {
	for _, b := range []byte(text) {
		all = append(all, int(b))
	}
	return all, nil
}

func (numbers) decode(token int) []byte { return fmt.Appendf(nil, "%d ", token) }

// tokenizerFile is tokenizer.json.
type tokenizerFile struct {
	Added      []marker `json:"added_tokens"`
	Normalizer *stage
	Splitter   *stage `json:"pre_tokenizer"`
	Framer     *stage `json:"post_processor"`
	Decoder    *stage
	Model      bytePairs
}

// transformers switches truncation and padding off unless its caller asks for them.
const harmlessInTokenizer = "version truncation padding"

// bytePairs is the model of tokenizer.json.
type bytePairs struct {
	Type         string
	Vocab        map[string]int
	Merges       []merge
	IgnoreMerges bool `json:"ignore_merges"` // a word that is a piece needs no merging
	ByteFallback bool `json:"byte_fallback"` // a character that is no piece is spelled in bytes
}

func (b *bytePairs) UnmarshalJSON(text []byte) error {
	// idsOf refuses a prompt that would need unk_token.
	err := decodeSettings(text, b, `unk_token fuse_unk dropout=0 continuing_subword_prefix="" end_of_word_suffix=""`)
	if b.Type != "BPE" { // which explains any setting that was refused
		return fmt.Errorf("its type is %q, and only \"BPE\" is known", b.Type)
	}
	return err
}

// A merge is two pieces, written as a list or with a space between them.
type merge [2]string

func (m *merge) UnmarshalJSON(text []byte) error {
	var both string
	if json.Unmarshal(text, &both) != nil {
		return json.Unmarshal(text, (*[2]string)(m))
	}
	m[0], m[1], _ = strings.Cut(both, " ")
	return nil
}

type tokenizer struct {
	bytePairs
	ranks  map[merge]int
	pieces map[int]string

	// A prompt goes through these in order.
	rawMarkers        markerSet
	normalizer        pipeline
	normalizedMarkers markerSet
	splitter          pipeline
	frame             frame

	speller speller
}

func readTokenizer(dir string) (*tokenizer, error) {
	var f tokenizerFile
	path := filepath.Join(dir, "tokenizer.json")
	if err := readSettings(path, &f, harmlessInTokenizer); err != nil {
		return nil, err
	}
	if err := f.override(dir); err != nil {
		return nil, err
	}
	t := &tokenizer{bytePairs: f.Model, ranks: map[merge]int{}, pieces: map[int]string{}}
	for piece, id := range t.Vocab {
		t.pieces[id] = piece
	}
	for rank, m := range t.Merges {
		t.ranks[m] = rank
	}
	err := cmp.Or(t.normalizer.add(f.Normalizer), t.splitter.add(f.Splitter), t.frame.add(f.Framer), t.speller.add(f.Decoder))
	if err == nil {
		err = t.addMarkers(f.Added)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %s: %w", errModel, path, err)
	}
	return t, nil
}

// noToken is the ID of a marker that a setting names, and that is neither added nor a piece.
const noToken = -1

// addMarkers numbers markers as the tokenizers library does, whatever IDs the files give: by their
// pieces, or else in order after the last piece. A marker that comes again takes the later options.
func (t *tokenizer) addMarkers(all []marker) (err error) {
	known, next := map[string]*marker{}, len(t.Vocab)
	for _, m := range all {
		id, isPiece := t.Vocab[m.Content]
		switch earlier := known[m.Content]; {
		case m.Content == "" || earlier != nil && m.namedBy != "":
			continue
		case earlier != nil:
			id = earlier.ID
		case !isPiece && m.namedBy != "":
			id = noToken
		case !isPiece:
			id = next
		}
		m.ID, known[m.Content], next = id, &m, max(next, id+1)
	}
	raw, normalized := map[string]*marker{}, map[string]*marker{}
	for text, m := range known {
		if m.normalized() {
			text = t.normalize(text)
			normalized[text] = m
		} else {
			raw[text] = m
		}
		t.pieces[m.ID] = text
	}
	if t.rawMarkers, err = newMarkerSet(raw); err == nil {
		t.normalizedMarkers, err = newMarkerSet(normalized)
	}
	return err
}

func (t *tokenizer) normalize(text string) string {
	return strings.Join(t.normalizer.words(text, false), "")
}

func (t *tokenizer) decode(token int) []byte {
	piece, ok := t.pieces[token]
	if !ok { // a model's vocabulary can be padded past its tokenizer's
		return nil
	}
	return []byte(t.speller.spell(piece))
}

func (t *tokenizer) encode(text string) ([]int, error) {
	if !utf8.ValidString(text) {
		return nil, fmt.Errorf("%w: the prompt is not UTF-8", errUsage)
	}
	all := slices.Clone(t.frame.prefix)
	for i, p := range t.parts(text) {
		if m := p.marker; m != nil && m.ID == noToken {
			return nil, fmt.Errorf("%w: the prompt has its %s %q, which has no token", errModel, m.namedBy, m.Content)
		} else if m != nil {
			all = append(all, m.ID)
			continue
		}
		for _, word := range t.splitter.words(p.text, i == 0) {
			for _, piece := range t.merged(word) {
				ids, err := t.idsOf(piece)
				if err != nil {
					return nil, err
				}
				all = append(all, ids...)
			}
		}
	}
	return append(all, t.frame.suffix...), nil
}

// parts returns the markers in text, and the normalized text between them.
func (t *tokenizer) parts(text string) (all []part) {
	for _, p := range t.rawMarkers.split(text) {
		if p.marker != nil {
			all = append(all, p)
		} else {
			all = append(all, t.normalizedMarkers.split(t.normalize(p.text))...)
		}
	}
	return all
}

// merged splits word into characters, and joins neighbours in the order of their ranks.
func (t *tokenizer) merged(word string) []string {
	if _, ok := t.Vocab[word]; ok && t.IgnoreMerges {
		return []string{word}
	}
	pieces := strings.Split(word, "")
	for {
		at, best := -1, len(t.ranks)
		for i := 1; i < len(pieces); i++ {
			if rank, ok := t.ranks[merge{pieces[i-1], pieces[i]}]; ok && (at < 0 || rank < best) {
				at, best = i-1, rank
			}
		}
		if at < 0 {
			return pieces
		}
		pieces = slices.Replace(pieces, at, at+2, pieces[at]+pieces[at+1])
	}
}

// idsOf returns the token of a piece, or else those of its bytes.
func (t *tokenizer) idsOf(piece string) (ids []int, _ error) {
	if id, ok := t.Vocab[piece]; ok {
		return []int{id}, nil
	}
	for _, b := range []byte(piece) {
		id, ok := t.Vocab[bytePiece(b)]
		if !ok || !t.ByteFallback {
			return nil, fmt.Errorf("%w: it has no token for %q, and no byte_fallback that spells it", errModel, t.speller.spell(piece))
		}
		ids = append(ids, id)
	}
	return ids, nil
}
